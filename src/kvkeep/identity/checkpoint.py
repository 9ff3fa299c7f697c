"""A digest of the files that an engine has just loaded a model or an adapter from."""

import hashlib
import json
import math
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from kvkeep.identity.digest import digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".tensors", ".npz")
_DESCRIPTIONS = ("config.json", "params.json", ".index.json", ".py")
_NO_BEARING = {"tokenizer_config.json", "generation_config.json", "training_args.bin"}
_SHARD = re.compile(r"-\d+(?=-of-\d+\.)")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_CLOCK_TICK = 2.0  # seconds within which a file system may give two writes the same time
_FILES_AT_ONCE = 8


class _ChangedError(OSError):
    """A file may no longer be the one that the engine read."""


def checkpoint_digest(
    path_or_repo: str | os.PathLike[str],
    revision: str | None,
    memo_dir: Path,
    *,
    subfolder: str | None = None,
    hub_cache: str | None = None,
    unchanged_since: float = math.inf,
) -> str | None:
    """Stands for the weights and settings in a folder, a file or a downloaded hub snapshot.

    Equal files give an equal digest wherever they lie. Each is read once, and remembered under
    `memo_dir`. None if there are no weights, if they cannot be read, or if a file has been replaced
    after the time `unchanged_since`.
    """
    try:
        root = Path(path_or_repo).expanduser()
        if not root.exists():
            root = _snapshot(str(path_or_repo), revision, hub_cache)
            if root.name != revision and _superseded_another(root, unchanged_since):
                return None
        files = _files(root / (subfolder or ""))
        if not any(name.endswith(_WEIGHTS) for name in files):
            return None
        content = partial(_content, memos=memo_dir / "checkpoints", since=unchanged_since)
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            contents = dict(zip(files, pool.map(content, files.values()), strict=True))
    except (OSError, ValueError):  # the latter for what is neither a path nor a repository's name
        return None
    return digest("checkpoint", contents).hex()


def _snapshot(repo: str, revision: str | None, cache: str | None) -> Path:
    from huggingface_hub import snapshot_download  # noqa: PLC0415 - comes with the engine

    # Asking for no file accepts a snapshot of which the engine fetched only what it needs.
    return Path(
        snapshot_download(
            repo, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
        )
    )


def _superseded_another(snapshot: Path, since: float) -> bool:
    """Whether the branch may have named an earlier commit when the engine read it."""
    return snapshot.stat().st_mtime > since and len(os.listdir(snapshot.parent)) > 1


def _files(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        whole = _SHARD.sub("", root.name)
        return {p.name: p for p in root.parent.iterdir() if _SHARD.sub("", p.name) == whole}
    # Not the folders below, where a trainer keeps its earlier checkpoints.
    names = {
        path.name
        for path in root.iterdir()
        if path.name.endswith(_WEIGHTS + _DESCRIPTIONS) and path.name not in _NO_BEARING
    }
    for index in root.glob("*.index.json"):
        names |= set(json.loads(index.read_bytes()).get("weight_map", {}).values())
    return {name: root / name for name in names if (root / name).is_file()}


def _content(path: Path, memos: Path, since: float) -> str:
    """The file's SHA-256."""
    target = path.resolve()
    in_hub_cache = target.parent.name == "blobs" and target.parents[1].name.startswith("models--")
    if in_hub_cache and _SHA256.fullmatch(target.name):
        return target.name
    before = path.stat()
    if not in_hub_cache and _replaced(path, since):
        raise _ChangedError(path)
    memo = memos / digest(os.fsencode(target), _version(before)).hex()
    with suppress(OSError):
        if _SHA256.fullmatch(known := memo.read_text("latin-1")):
            return known

    settled = time.time() - before.st_ctime > _CLOCK_TICK
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    if _version(path.stat()) != _version(before):
        raise _ChangedError(path)
    if settled:
        with suppress(OSError):  # the next run reads the file again
            memos.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            memos.mkdir(mode=0o700, exist_ok=True)
            memo.write_text(content)
    return content


def _replaced(file: Path, since: float) -> bool:
    """Whether the file was written, or a link or folder on the way to it was swapped."""
    for path in {*(named := file.absolute()).parents, named, *named.resolve().parents}:
        status = path.lstat()
        # A folder's two times move together when its content changes, but not when it is renamed.
        if status.st_ctime > since and (path.is_symlink() or status.st_ctime > status.st_mtime):
            return True
    return file.stat().st_ctime > since


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
