"""A digest of all that SGLang loaded at its launch: model, draft, adapters and KV scales."""

import functools
from pathlib import Path

import psutil
from huggingface_hub import try_to_load_from_cache
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_spec

from kvkeep.identity.checkpoint import checkpoint_digest
from kvkeep.identity.digest import digest

# The others make weights up, or fetch them from somewhere else than the model's files.
_FROM_FILES = {
    *("auto", "bitsandbytes", "fastsafetensors", "gguf", "instanttensor", "layered", "mistral"),
    *("pt", "runai_streamer", "safetensors", "sharded_state"),
}


def launch_weights(memos: Path) -> str | None:
    """None unless files vouch for all of it."""
    model, spec = get_model(), get_spec()
    formats = {model.load_format, spec.speculative_draft_load_format or model.load_format}
    if not formats <= _FROM_FILES or model.weight_cache_mode != "off":
        return None
    adapters = get_lora().lora_paths or ()
    checkpoints = [
        (model.model_path, model.revision),
        (spec.speculative_draft_model_path, spec.speculative_draft_model_revision),
        (model.modelopt_checkpoint_restore_path, None),
        (get_exec().moe.kt_weight_path, None),
        (spec.uno_lora_path, None),
        # Page keys hide which adapter a request used, so all of them count for every page.
        *((adapter.lora_path, None) for adapter in adapters),
    ]
    files = [
        model.quantization_param_path,
        model.decrypted_config_file,
        model.decrypted_draft_config_file,
    ]
    digests = [
        _checkpoint(name, revision, model.download_dir, memos) if name else ""
        for name, revision in checkpoints
    ] + [_file(name) if name else "" for name in files]
    owners = [(adapter.lora_name, adapter.lora_path) for adapter in adapters]  # as in page keys
    return None if None in digests else digest("sglang", digests, owners).hex()


# Both are cached, because a later attach still serves what was loaded at the launch.
@functools.cache
def _checkpoint(name: str, revision: str | None, downloads: str | None, memos: Path) -> str | None:
    weights = checkpoint_digest(
        name, revision, memos, hub_cache=downloads, unchanged_since=_launched()
    )
    if not (weights and downloads) or Path(name).exists():
        return weights
    # --download-dir takes only the weights, and leaves the model's settings in the usual place.
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    settings = _file(config) if isinstance(config, str) else None
    return settings and weights + settings


@functools.cache
def _file(name: str) -> str | None:
    try:
        content, changed = Path(name).read_bytes(), Path(name).stat().st_ctime
    except OSError:
        return None
    return digest(content).hex() if changed <= _launched() else None


def _launched() -> float:
    """A file that has changed since may not be the one that SGLang read."""
    return float(psutil.Process().create_time())
