"""Everything in vLLM's configuration that shapes KV, as a `Model`."""

import platform
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import vllm
from vllm.config import VllmConfig
from vllm.config.utils import normalize_value
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

from kvkeep.engines.vllm.incidental import INCIDENTAL
from kvkeep.identity.checkpoint import checkpoint_digest
from kvkeep.identity.digest import digest
from kvkeep.identity.engine_settings import with_content
from kvkeep.identity.model import Model

# Others make their weights up, or fetch them from elsewhere than the model's files.
_FORMATS_FROM_FILES = {
    *("auto", "hf", "mistral", "pt", "npcache", "gguf", "bitsandbytes", "sharded_state"),
    *("safetensors", "fastsafetensors", "instanttensor"),
    *("runai_streamer", "runai_streamer_sharded"),
}
_ROPE_BY_CONTEXT_LENGTH = re.compile(r'"(longrope|su|dynamic|short_factor)"')
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[0-9a-f]{40}/?$")


def model_of(config: VllmConfig, weights: str | None) -> Model:
    """This worker's shard of the model."""
    tensor, pipeline, context = get_tp_group(), get_pp_group(), get_pcp_group()
    return Model(
        name_of(config),
        weights,
        tensor.rank_in_group,
        tensor.world_size,
        pp_rank=pipeline.rank_in_group,
        pp_size=pipeline.world_size,
        cp_rank=context.rank_in_group,
        cp_size=context.world_size,
        config=settings_of(config),
    )


def name_of(config: VllmConfig) -> str:
    """Under HF_HUB_OFFLINE, vLLM replaces a hub name with the path of its snapshot."""
    name: str = config.model_config.model
    snapshot = _SNAPSHOT.search(name)
    return snapshot[1].replace("--", "/") if snapshot else name


def settings_of(config: VllmConfig) -> dict[str, object]:
    """Each has a name of its own, by which `explain` can point to it."""
    layers = config.compilation_config.static_forward_context
    # Drafts from no model, as n-grams, leave no KV.
    settings = _settings(config, skip="" if _draft(config) else "speculative_config")
    return {
        "engine": f"vllm {vllm.__version__}, transformers {transformers.__version__}",
        "device": _device(config),
        "layers": normalize_value({name: _layer_settings(layer) for name, layer in layers.items()}),
        "rope_length": list(map(_rope_length, _models(config))),
        **dict(settings),
        **INCIDENTAL.other_variables("VLLM_"),
    }


def files_digest(worker: Any, memo_dir: Path, loaded_after: float) -> str | None:
    """Stands for the files of the model and of its draft model, if vLLM's weights are theirs."""
    config = worker.vllm_config
    loaders = [config.load_config, getattr(config.speculative_config, "draft_load_config", None)]
    if any(loader and loader.load_format not in _FORMATS_FROM_FILES for loader in loaders):
        return None
    sources = [(m.model_weights or m.model, m.revision, None) for m in _models(config)]
    for module in worker.get_model().modules():  # Ultravox takes its decoder from elsewhere
        others = getattr(module, "secondary_weights", ())
        sources += [(other.model_or_path, other.revision, other.subfolder) for other in others]
    files = partial(
        checkpoint_digest, hub_cache=config.load_config.download_dir, unchanged_since=loaded_after
    )
    digests = [
        # By the commit, not the branch.
        files(name, getattr(revision, "resolved", revision), memo_dir, subfolder=subfolder)
        for name, revision, subfolder in sources
    ]
    if None in digests:
        return None
    return digest("several", digests).hex() if digests[1:] else digests[0]


def configured_at(config: VllmConfig) -> float:
    """A time shortly before vLLM read the weights: it names an instance by the clock."""
    # Replicas under Ray get a suffix.
    return int(config.instance_id.partition("_")[0]) / 1e9


def adapter_settings(config: VllmConfig) -> object:
    return config.lora_config and dict(_settings(config.lora_config))


def _draft(config: VllmConfig) -> Any:
    """The draft model's configuration. Methods without a model, as n-gram, name the target."""
    drafting = config.speculative_config
    if drafting is None or drafting.draft_model_config is drafting.target_model_config:
        return None
    return drafting.draft_model_config


def _models(config: VllmConfig) -> list[Any]:
    return list(filter(None, [config.model_config, _draft(config)]))


def _settings(config: Any, path: str = "", skip: str = "") -> Iterator[tuple[str, object]]:
    """Every field of one of vLLM's configuration classes, and of those inside it, that counts."""
    for name in (field.name for field in fields(config)):
        value = getattr(config, name, None)
        if value is None or name == skip or INCIDENTAL.has(type(config).__name__, name):
            continue
        if is_dataclass(value) and type(value).__module__.startswith("vllm.config."):
            yield from _settings(value, f"{path}{name.removesuffix('_config')}.")
        else:
            yield path + name, with_content(_spelled(value))


def _spelled(value: object) -> object:
    try:
        return normalize_value(value)
    except TypeError:  # an object of a plugin's: at worst its address makes a miss of a hit
        return repr(value)


def _rope_length(model: Any) -> int | None:
    depends = _ROPE_BY_CONTEXT_LENGTH.search(model.hf_config.to_json_string())
    return model.max_model_len if depends else None


def _layer_settings(layer: Any) -> dict[str, object]:
    scales: dict[str, Any] = {name: getattr(layer, name, None) for name in ("_k_scale", "_v_scale")}
    settings: dict[str, object]
    settings = {name: scale.tolist() for name, scale in scales.items() if torch.is_tensor(scale)}
    if hasattr(layer, "get_attn_backend"):
        settings["backend"] = layer.get_attn_backend()
    return settings


def _device(config: VllmConfig) -> list[object]:
    if (kind := config.device_config.device_type) != "cpu":
        return [kind]
    # The CPU back end orders the bytes of a block to suit the instruction set.
    return [kind, platform.machine(), torch.cpu._is_amx_tile_supported()]
