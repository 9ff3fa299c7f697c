"""Everything in vLLM's configuration that shapes KV, as a `Model`."""

import platform
import re
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.config.utils import normalize_value
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

from kvkeep.identity.checkpoint import checkpoint_digest
from kvkeep.identity.digest import digest
from kvkeep.identity.model import Model

# Others make their weights up, or fetch them from elsewhere than the model's files.
_FORMATS_FROM_FILES = {
    *("auto", "hf", "mistral", "pt", "npcache", "gguf", "bitsandbytes", "sharded_state"),
    *("safetensors", "fastsafetensors", "instanttensor"),
    *("runai_streamer", "runai_streamer_sharded"),
}
_MODEL = (
    *("hf_config", "dtype", "quantization", "quantization_config", "code_revision"),
    *("model_impl", "model_class_overrides", "runner_type", "disable_sliding_window"),
)
_MULTIMODAL = (
    *("media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize"),
    *("mm_encoder_attn_dtype", "video_pruning_rate", "video_pruning_method"),
)
_CACHE = (
    *("cache_dtype", "sliding_window_cache_dtype", "kv_cache_dtype_skip_layers", "sliding_window"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "use_replayssm", "use_kda_recoverssm"),
    *("kv_cache_layout", "kv_sharing_fast_prefill", "swa_bounded_replay"),
)
_CONTEXT_PARALLEL = ("decode_context_parallel_size", "cp_kv_cache_interleave_size")
_DRAFTING = ("method", "num_speculative_tokens", "parallel_drafting", "kv_cache_dtype")
_ADAPTERS = (
    *("lora_dtype", "target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
    *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
)
_ROPE_BY_CONTEXT_LENGTH = re.compile(r'"(longrope|su|dynamic|short_factor)"')


def model_of(config: VllmConfig, weights: str | None) -> Model:
    """This worker's shard of the model."""
    layers = config.compilation_config.static_forward_context
    settings = {
        "vllm": vllm.__version__,
        "device": _device(config),
        "models": [_model_settings(model) for model in _models(config)],
        "cache": _pick(config.cache_config, _CACHE),
        "attention": config.attention_config,
        "layers": {name: _layer_settings(layer) for name, layer in layers.items()},
        "loader": _pick(config.load_config, ("load_format", "model_loader_extra_config")),
        "context_parallel": _pick(config.parallel_config, _CONTEXT_PARALLEL),
        "drafting": _pick(config.speculative_config, _DRAFTING) if _draft(config) else None,
    }
    tensor, pipeline, context = get_tp_group(), get_pp_group(), get_pcp_group()
    return Model(
        config.model_config.model,
        weights,
        tensor.rank_in_group,
        tensor.world_size,
        pp_rank=pipeline.rank_in_group,
        pp_size=pipeline.world_size,
        cp_rank=context.rank_in_group,
        cp_size=context.world_size,
        config={name: normalize_value(value) for name, value in settings.items()},
    )


def files_digest(config: VllmConfig, memo_dir: Path, loaded_after: float) -> str | None:
    """Stands for the files of the model and of its draft model, if vLLM's weights are theirs."""
    if config.load_config.load_format not in _FORMATS_FROM_FILES:
        return None
    digests = [
        checkpoint_digest(
            model.model_weights or model.model,
            getattr(model.revision, "resolved", model.revision),  # the commit, not the branch
            memo_dir,
            hub_cache=config.load_config.download_dir,
            unchanged_since=loaded_after,
        )
        for model in _models(config)
    ]
    if None in digests:
        return None
    return digest("with a draft", digests).hex() if _draft(config) else digests[0]


def configured_at(config: VllmConfig) -> float:
    """A time shortly before vLLM read the weights: it names an instance by the clock."""
    # Replicas under Ray get a suffix.
    return int(config.instance_id.partition("_")[0]) / 1e9


def adapter_settings(config: VllmConfig) -> object:
    return normalize_value(_pick(config.lora_config, _ADAPTERS))


def _draft(config: VllmConfig) -> Any:
    """The draft model's configuration. Methods without a model, as n-gram, name the target."""
    drafting = config.speculative_config
    if drafting is None or drafting.draft_model_config is drafting.target_model_config:
        return None
    return drafting.draft_model_config


def _models(config: VllmConfig) -> list[Any]:
    return list(filter(None, [config.model_config, _draft(config)]))


def _model_settings(model: Any) -> dict[str, object]:
    settings = _pick(model, _MODEL) | _pick(model.multimodal_config, _MULTIMODAL)
    if _ROPE_BY_CONTEXT_LENGTH.search(model.hf_config.to_json_string()):
        settings["max_model_len"] = model.max_model_len
    return settings


def _layer_settings(layer: Any) -> dict[str, object]:
    scales = _pick(layer, ("_k_scale", "_v_scale"))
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


def _pick(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the attributes that this version of vLLM has."""
    return {name: getattr(source, name) for name in names if hasattr(source, name)}
