"""Locks that the kernel releases when their holder dies, in whichever container it ran."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DEADLINE = 2.0
"""Seconds to wait for another process. A stopped one keeps its locks, so no wait is longer."""

_held: set["FileLock"] = set()


class FileLock:
    """An exclusive lock on a file or folder that is still at `path`."""

    def __init__(self, path: Path, *, timeout: float = DEADLINE, create: bool = False) -> None:
        """Raises TimeoutError if another holds it, and FileNotFoundError if it is gone."""
        # NFS grants exclusive locks only on files that are open for writing.
        flags = os.O_RDONLY if path.is_dir() else os.O_RDWR | (os.O_CREAT if create else 0)
        self._fd = os.open(path, flags, 0o600)
        _held.add(self)
        try:
            self._acquire(path, time.monotonic() + timeout)
        except OSError:
            self.release()
            raise

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if self in _held:
            # Closing is not enough: a child that was forked just as it was opened has it too.
            with suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)
        self.disown()

    def disown(self) -> None:
        """Leaves the lock to any other process that has it."""
        if self in _held:
            _held.remove(self)
            os.close(self._fd)

    def _acquire(self, path: Path, deadline: float) -> None:
        while True:
            with suppress(BlockingIOError, PermissionError):  # SMB answers with the latter
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another process holds {path}")
            time.sleep(0.001)
        if not os.path.samestat(os.fstat(self._fd), path.stat()):
            raise FileNotFoundError(f"{path} was replaced")


class Owner:
    """This process's presence in a tier: a locked file, which outlives it only if it is killed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        while True:
            self.name = secrets.token_hex(8)
            # Until the new file is locked, another process may take it for a dead owner's.
            with suppress(TimeoutError, FileNotFoundError):
                self._lock = FileLock(folder / self.name, timeout=0, create=True)
                break
            folder.stat()

    def leave(self) -> None:
        with self._lock:
            (self._folder / self.name).unlink(missing_ok=True)

    def abandon(self) -> None:
        """Leaves as if killed, so that another process clears up after this one."""
        self._lock.release()


def any_alive(owners: Path) -> bool:
    for path in owners.glob("*"):
        try:
            FileLock(path, timeout=0).release()
        except TimeoutError:
            return True
        except FileNotFoundError:
            continue
    return False


@contextmanager
def dead_owners(folder: Path) -> Iterator[list[str]]:
    """Yields their names, and forgets them if the block succeeds."""
    locks = {}
    try:
        for path in list(folder.glob("*")):
            with suppress(TimeoutError, FileNotFoundError):
                locks[path] = FileLock(path, timeout=0)
        yield [path.name for path in locks]
        for path in locks:
            path.unlink(missing_ok=True)
    finally:
        for lock in locks.values():
            lock.release()


def _release_inherited() -> None:
    # A child that kept these would make its dead parent look alive.
    for lock in list(_held):
        lock.disown()


os.register_at_fork(after_in_child=_release_inherited)
