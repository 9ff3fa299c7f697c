"""The shared memory behind a store's memory tier, from its first process to its last."""

import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.locks import DEADLINE, FileLock, any_alive

ROOT = Path("/dev/shm") if os.path.isdir("/dev/shm") else Path(tempfile.gettempdir())
DATA, INDEX = "data", "index.db"
_PREFIX = f"kvkeep-{os.getuid()}-"


def arena_of(store: Path) -> Path:
    """The folder in shared memory for the store in the folder `store`, at this version."""
    found = store.stat()
    name = b"%s:%d:%d" % (os.fsencode(Folder(store).records), found.st_dev, found.st_ino)
    return ROOT / f"{_PREFIX}{hashlib.sha256(name).hexdigest()[:16]}"


@contextmanager
def joining(arena: Path) -> Iterator[Path]:
    """Keeps others from joining or leaving, and yields the folder of the live instance.

    That folder is new and empty if no process is alive. Each instance has a name of its own, so
    that a process which outlives its files can never pair one's index with another's bytes.
    """
    while True:
        arena.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError):  # the last process out has just removed it
            gate = _gate(arena, DEADLINE)
            break
    with gate:
        instance = _live_instance(arena) or arena / secrets.token_hex(8)
        instance.mkdir(mode=0o700, exist_ok=True)
        yield instance


def remove_if_unused(arena: Path, timeout: float = DEADLINE) -> None:
    with suppress(FileNotFoundError, TimeoutError), _gate(arena, timeout):
        if _live_instance(arena) is None:
            arena.rmdir()


def remove_dead_arenas() -> None:
    """Frees the memory of this user's stores whose processes were all killed."""
    for arena in ROOT.glob(f"{_PREFIX}*"):
        with suppress(PermissionError):
            remove_if_unused(arena, timeout=0)


def is_whole(instance: Path) -> bool:
    """Cleaners delete files in use: systemd empties shared memory when its user logs out."""
    return (instance / DATA).exists() and (instance / INDEX).exists()


def _gate(arena: Path, timeout: float) -> FileLock:
    found = arena.lstat()
    # Anyone may create a name in shared memory, and KV reveals prompts.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{arena} is not a private folder of this user")
    return FileLock(arena, timeout=timeout)


def _live_instance(arena: Path) -> Path | None:
    """Removes the dead instances on the way."""
    for instance in list(arena.iterdir()):
        if is_whole(instance) and any_alive(instance / "owners"):
            return instance
        shutil.rmtree(instance)
    return None
