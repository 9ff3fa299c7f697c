"""Which model, and which shard of it, computed the KV."""

import copy
import logging
import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, field
from numbers import Integral

from kvkeep.arrays import FAMILY_BYTES
from kvkeep.identity.digest import digest

log = logging.getLogger("kvkeep")


def private_weights(run: object = None) -> str:
    """A name for weights that nothing identifies. Only those who know `run` can share it."""
    return f"run-{secrets.token_hex(16) if run is None else digest(run).hex()}"


@dataclass(frozen=True)
class Model:
    """Two models share KV only if every field is equal."""

    name: str | None = None
    weights: str | None = None
    """A digest of the weights. Without one, only this object and its copies find their KV."""
    tp_rank: int = 0
    tp_size: int = 1
    _: KW_ONLY
    pp_rank: int = 0
    pp_size: int = 1
    cp_rank: int = 0
    cp_size: int = 1
    config: Mapping[str, object] = field(default_factory=dict, hash=False)
    """Whatever else shapes KV, as JSON values: the engine, RoPE settings, KV scales."""

    def __post_init__(self) -> None:
        for name in ("name", "weights"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a string or None, not {type(value).__name__}")
        for axis in ("tp", "pp", "cp"):
            rank, size = getattr(self, f"{axis}_rank"), getattr(self, f"{axis}_size")
            if not (
                isinstance(rank, Integral)
                and isinstance(size, Integral)
                and 0 <= int(rank) < int(size)
            ):
                raise ValueError(
                    f"{axis}_rank={rank!r} with {axis}_size={size!r}: "
                    "both must be integers, with 0 <= rank < size"
                )
            object.__setattr__(self, f"{axis}_rank", int(rank))
            object.__setattr__(self, f"{axis}_size", int(size))
        object.__setattr__(self, "config", copy.deepcopy(dict(self.config)))
        if not self.weights:
            log.warning(
                "kvkeep: the weights of %s are not identified, so no other run can reuse its KV",
                self.name or "this model",
            )
            object.__setattr__(self, "weights", private_weights())

    @property
    def is_leader(self) -> bool:
        """Whether this is the one shard that speaks for all, so that tokens are counted once."""
        return self.tp_rank == self.pp_rank == self.cp_rank == 0

    def namespace(self, layout: object, *, replicated: bool = False) -> bytes:
        """Where this shard's KV in `layout` lives. Tensor-parallel ranks share replicated KV."""
        fields = asdict(self)
        if replicated:
            fields["tp_rank"] = None
        family = digest("family", fields | dict.fromkeys(("tp_rank", "pp_rank", "cp_rank")))
        return family[:FAMILY_BYTES] + digest("namespace", fields, layout)[FAMILY_BYTES:]

    def __str__(self) -> str:
        shards = "".join(
            f", {axis} {getattr(self, f'{axis}_rank')}/{size}"
            for axis in ("tp", "pp", "cp")
            if (size := getattr(self, f"{axis}_size")) > 1
        )
        return f"model {self.name!r}, weights {str(self.weights)[:16]}{shards}"
