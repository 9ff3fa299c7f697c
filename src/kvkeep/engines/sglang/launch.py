"""Adds kvkeep to a command that starts SGLang."""

import itertools
import json
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

EXTRA_CONFIG = {
    "backend_name": "kvkeep",
    "module_path": "kvkeep.engines.sglang",
    "class_name": "KVKeepStorage",
    "hicache_storage_pass_prefix_keys": True,  # so that eviction can keep the heads of chains
}

_ENABLE = "--enable-hierarchical-cache"
_STORAGE = "--hicache-storage-backend"
_EXTRA = "--hicache-storage-backend-extra-config"
_CLASHING = (
    "--disable-radix-cache",
    "--enable-flexkv",
    "--enable-lmcache",
    "--enable-unified-cache-external-linker",
)


def recognizes(argv: Sequence[str]) -> bool:
    """Of a wrapper script, `--model-path` tells: vLLM has no such flag."""
    words = [Path(word).name for word in argv]
    return (
        "sglang.launch_server" in argv
        or ("sglang", "serve") in itertools.pairwise(words)
        or any(word.partition("=")[0] == "--model-path" for word in argv)
    )


def command(argv: Sequence[str]) -> list[str]:
    """Keeps the user's own HiCache flags. Raises ValueError for those that rule kvkeep out."""
    _, config = _take(argv, "--config")
    in_file = _table(f"--config {config}", lambda: _read(Path(config))) if config else {}
    given = {f"--{str(name).replace('_', '-')}": value for name, value in in_file.items()}
    for flag in _CLASHING:
        if flag in argv or given.get(flag):
            raise ValueError(f"kvkeep needs HiCache, which {flag} rules out: remove that flag")

    rest, storage = _take(argv, _STORAGE)
    rest, text = _take(rest, _EXTRA)
    typed = text is not None and not text.startswith("@")
    storage, text = storage or given.get(_STORAGE), text or given.get(_EXTRA)
    extra = _table(_EXTRA, lambda: _parse(text or {}))
    if storage not in (None, "file", "dynamic") or not _is_ours(extra):
        raise ValueError(
            f"SGLang takes one storage back end, and the command has {storage or 'dynamic'!r} "
            f"already: remove {_STORAGE} and its extra config"
        )
    merged = EXTRA_CONFIG | extra
    # A file that needs no change stays a file, and its contents stay out of the process list.
    if merged != extra or not isinstance(text, str):
        if not typed and (secret := extra.keys() & {"key", "remote"}):
            raise ValueError(
                f"the file's {min(secret)!r} would show in the process list: "
                f"set KVKEEP_{min(secret).upper()} instead"
            )
        text = json.dumps(merged, default=str)
    return [*rest, *([] if _ENABLE in rest else [_ENABLE]), _STORAGE, "dynamic", _EXTRA, text]


def _is_ours(extra: dict[str, Any]) -> bool:
    return extra.get("class_name") in (None, EXTRA_CONFIG["class_name"])


def _take(argv: Sequence[str], flag: str) -> tuple[list[str], str | None]:
    """The command without `flag`, and the flag's last value."""
    rest, value, words = [], None, iter(argv)
    for word in words:
        name, joined, attached = word.partition("=")
        # SGLang takes any unambiguous start of a flag for the flag.
        abbreviated = flag == _EXTRA and flag.startswith(name) and len(name) > len(_STORAGE)
        if name != flag and not abbreviated:
            rest.append(word)
        elif (value := attached if joined else next(words, "--")).startswith("--"):
            raise ValueError(f"{flag} needs a value")
    return rest, value


def _table(source: str, read: Callable[[], object]) -> dict[str, Any]:
    try:
        table = read()
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {source}: {error}") from None
    if not isinstance(table, dict):
        raise ValueError(f"{source} must map names to values, but holds a {type(table).__name__}")
    return table


def _parse(extra: object) -> object:
    if not isinstance(extra, str):
        return extra
    return _read(Path(extra[1:])) if extra.startswith("@") else json.loads(extra)


def _read(path: Path) -> object:
    text = path.read_text(encoding="utf-8-sig")
    match path.suffix.lower():
        case ".json":
            return json.loads(text)
        case ".toml":
            return tomllib.loads(text)
        case ".yaml" | ".yml":
            import yaml  # noqa: PLC0415 - comes with SGLang

            try:
                return yaml.safe_load(text) or {}
            except yaml.YAMLError as error:
                raise ValueError(error) from None
    raise ValueError(f"{path} is not a .json, .toml or .yaml file")
