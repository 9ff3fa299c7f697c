"""Where one model's layer groups live in a store."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from kvkeep.arrays import Keys
from kvkeep.identity.chain import Chain
from kvkeep.identity.digest import digest
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Group, Kind, Layout, chain_block_tokens
from kvkeep.metrics.series import UNNAMED

# Any other setting is known by its digest: a URL, JSON or a list of options may hold a credential.
_SHOWN = re.compile(r"[\w.,+/ -]{0,80}")


@dataclass(frozen=True)
class Namespaces:
    layout: tuple[Group, ...]
    ids: tuple[bytes, ...]
    """One for each group."""
    identity: dict[str, object]
    """What the ids were made from, for people to compare."""

    @classmethod
    def of(cls, model: Model, layout: Layout, key: bytes = b"") -> "Namespaces":
        """`key` stands for the store's encryption key, if it has one."""
        groups = [asdict(group) for group in layout]
        ids = (
            model.namespace([groups, index, key], replicated=group.replicated)
            for index, group in enumerate(layout)
        )
        identity = {name: value for name, value in vars(model).items() if name != "config"}
        identity["dtype"] = ", ".join(sorted({group.dtype for group in layout}))
        identity["layout"] = digest(groups).hex()
        if key:
            identity["key"] = key[:4].hex()
        identity |= {f"config.{name}": _shown(value) for name, value in model.config.items()}
        return cls(tuple(layout), tuple(ids), identity)

    def describe(self) -> dict[str, object]:
        return asdict(self) | {"ids": [id_.hex() for id_ in self.ids]}

    @classmethod
    def described(cls, description: Any) -> "Namespaces":
        layout = (Group(**g | {"kind": Kind(**g["kind"])}) for g in description["layout"])
        ids = map(bytes.fromhex, description["ids"])
        return cls(tuple(layout), tuple(ids), description["identity"])

    @property
    def model(self) -> str:
        return str(self.identity["name"] or UNNAMED)

    @property
    def block_tokens(self) -> int:
        return chain_block_tokens(self.layout)

    def keys(self, chain: Chain) -> list[Keys]:
        if chain.block_tokens != self.block_tokens:
            raise ValueError(
                f"the chain has blocks of {chain.block_tokens} tokens, not {self.block_tokens}"
            )
        return list(map(chain.keys, self.ids, (group.block_tokens for group in self.layout)))


def _shown(value: object) -> object:
    plain = isinstance(value, str | int | float | None) and _SHOWN.fullmatch(str(value))
    return value if plain else digest(value).hex()
