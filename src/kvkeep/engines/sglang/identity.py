"""Which model SGLang is serving now. Its page keys say nothing of that."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

from kvkeep.engines.sglang.incidental import INCIDENTAL
from kvkeep.engines.sglang.updates import watch
from kvkeep.engines.sglang.weights import launch_weights
from kvkeep.identity.engine_settings import with_content
from kvkeep.identity.model import Model, private_weights

log = logging.getLogger("kvkeep")


class Identity:
    def __init__(self, config: HiCacheStorageConfig, memos: Path) -> None:
        self._config, self._updates = config, watch()
        self._published = context.get_context().is_config_namespace_published("model")
        self._flags = _flags() if self._published else {}
        self._weights = None
        if self._published and self._updates.epoch == 0:
            self._weights = launch_weights(memos)
        if not self._weights:
            log.warning(
                "kvkeep: the weights are not identified, so no other run can reuse their KV"
            )
        self._known: tuple[object, Model] | None = None

    def current(self) -> Model | None:
        """None while nothing may be read or written."""
        if (epoch := self._updates.epoch) is None:
            return None
        state = (epoch, context.get_serving().weight_version if self._published else None)
        if not self._known or self._known[0] != state:
            self._known = state, self._model(*state)
        return self._known[1]

    def _model(self, epoch: int, version: str | None) -> Model:
        launch = context.get_server_args() if self._published else None
        weights = self._weights
        if not weights or epoch or (launch and launch.weight_version != version):
            weights = private_weights([self._updates.run, epoch, launch and launch.model_path])
        config = self._config
        return Model(
            config.model_name,
            weights,
            config.tp_rank,
            config.tp_size,
            pp_rank=config.pp_rank,
            pp_size=config.pp_size,
            cp_rank=config.attn_cp_rank,
            cp_size=config.attn_cp_size,
            config={
                "engine": f"sglang {sglang.__version__}",
                "rocm": bool(torch.version.hip),  # where fp8 has another encoding
                "weight_version": version,
                "dcp": (config.dcp_rank, config.dcp_size),
                **self._flags,
            },
        )


def _flags() -> dict[str, Any]:
    """The flags and variables that may bear on KV, as SGLang has resolved them."""
    flags = {
        name: with_content(value)
        for group, bag in context.get_context()._config_bags.items()
        for name, value in _leaves(bag)
        if value is not None and not INCIDENTAL.has(group, name)
    }
    as_json: dict[str, Any] = json.loads(json.dumps(flags, default=_spell))
    return as_json | INCIDENTAL.other_variables("SGLANG_", "SGL_")


def _spell(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _leaves(bag: Any) -> Iterator[tuple[str, object]]:
    yield from bag._fields.items()
    for inner in bag._subs.values():
        yield from _leaves(inner)
