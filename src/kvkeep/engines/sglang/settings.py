"""The store that SGLang's own settings ask for."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs

from kvkeep import machine
from kvkeep.settings import Settings, as_typed, refuse_slips
from kvkeep.store import Store

# SGLang's host pool is the large memory tier. This one only has to let writes run ahead of the
# disk, and to hand fresh pages to other ranks and replicas.
_LARGEST_DEFAULT_MEMORY, _DEFAULT_MEMORY_SHARE = 1 << 30, 0.1


def open_store(extra: Mapping[str, Any]) -> Store:
    """kvkeep's keys in the extra config come first, then the `file` back end's settings."""
    refuse_slips(extra)
    extra = as_typed(extra)
    folder = envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get() or extra.get("file_storage_path")
    settings: dict[str, Any] = {
        "dir": folder or None,
        "disk": _max_size(extra),
        "wait": _decodes_only() or None,
        **{f.name: extra[f.name] for f in fields(Settings) if extra.get(f.name) not in (None, "")},
    }
    if Settings.resolve(**settings).memory is None:
        share = int(machine.memory_bytes() * _DEFAULT_MEMORY_SHARE)
        settings["memory"] = min(_LARGEST_DEFAULT_MEMORY, share)
    store = Store(**settings)
    store.prepare(_LARGEST_DEFAULT_MEMORY)  # first touch would halve the speed of early requests
    return store


def _decodes_only() -> bool:
    try:
        return bool(context.get_disagg().disaggregation_mode == "decode")
    except ValueError:  # outside a server
        return False


def _max_size(extra: Mapping[str, Any]) -> str | None:
    size = str(extra.get("max_size", envs.SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE.get()) or 0).strip()
    if size in ("", "0"):  # no limit there, so the default here
        return None
    return f"{size}B" if size.endswith("i") else size
