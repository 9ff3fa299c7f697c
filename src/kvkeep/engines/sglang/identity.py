"""Which model SGLang is serving now. Its page keys say nothing of that."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import sglang
import torch
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

from kvkeep.engines.sglang.updates import watch
from kvkeep.engines.sglang.weights import launch_weights
from kvkeep.identity.digest import digest
from kvkeep.identity.model import Model

log = logging.getLogger("kvkeep")

# Every other flag about the model counts, so a flag that SGLang adds cannot cause a wrong hit.
_ONLY_LOADING = re.compile(
    r"model_path|revision|download_dir|load_format|model_loader_extra_config|model_checksum"
    r"|trust_remote_code|startup_weight_load_mode|engine_info_bootstrap_port"
    r"|quantization_param_path|(weight_loader|weight_cache|remote_instance)_\w+"
)
_SHAPES_KV = re.compile(
    r"device|dllm_algorithm\w*|kt_method|speculative_algorithm|speculative_draft_\w+_size"
    r"|\w*(attention_backend|attn_backend|dtype|quantization|indexer|int8_mamba_checkpoint)"
    r"|enable_\w*(replay|replayssm|unified_memory|page_major_kv_layout|embedding_interpolation)"
    r"|lora_target_modules|cp_strategy|enable_dsa_cache_layer_split"
)
_VARIABLE_SHAPES_KV = re.compile(r"SGLANG_\w*(KV_?CACHE|LAYOUT|ROPE|FP8|FP4|AITER|PARTITION)\w*")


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
            weights = f"run-{digest(self._updates.run, epoch, launch and launch.model_path).hex()}"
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
    """The flags and variables that bear on KV, as SGLang has resolved them."""
    flags = {
        n: v for n, v in _leaves(context.get_model()).items() if not _ONLY_LOADING.fullmatch(n)
    }
    for group in ("device", "exec", "lora", "memory", "mm", "parallel", "spec"):
        leaves = _leaves(context.get_context().config_bag(group))
        flags |= {name: value for name, value in leaves.items() if _SHAPES_KV.fullmatch(name)}
    flags |= {name: v for name, v in os.environ.items() if _VARIABLE_SHAPES_KV.fullmatch(name)}
    as_json: dict[str, Any] = json.loads(json.dumps(flags, default=_spell))
    return as_json


def _spell(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def _leaves(bag: Any) -> dict[str, object]:
    leaves = dict(bag._fields)
    for inner in bag._subs.values():
        leaves |= _leaves(inner)
    return leaves
