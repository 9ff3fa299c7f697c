"""A database in the store's folder, which starts afresh when it is deleted or damaged."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kvkeep import machine
from kvkeep.tiers.records.database import DamagedDatabaseError, Database, create_database
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.locks import FileLock

_LOG_LOOKED_FOR_EVERY = 0.25  # seconds


class HealingDatabase(Database):
    def __init__(
        self,
        folder: Folder,
        name: str,
        schema: Callable[[], str],
        on_open: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_open` is called whenever this process has moved to another file of that name."""
        self.path = folder.records / name
        # An idle process would keep all others out, and no hit rests on these rows alone.
        super().__init__(self.path, one_log=False)
        self._folder, self._schema, self._on_open = folder, schema, on_open
        self._inode: int | None = None
        self._following, self._next_look = threading.RLock(), 0.0

    def follow(self) -> None:
        """Opens the file, creating it and its folder if need be, unless it is the one in use."""
        if self._is_current():
            return
        with self._following:
            if self._is_current():
                return
            self.disconnect()
            self._folder.create()
            with self._creators_lock():
                if not self.path.exists():
                    local = not machine.is_network_folder(self._folder.path)
                    create_database(self.path, self._schema(), shared_memory=local)
                self._inode = self.path.stat().st_ino
            try:
                self._on_open()
            except OSError:
                self._inode = None  # so that the next use tries again
                raise

    def start_afresh(self) -> None:
        with self._following:
            with self._creators_lock():
                if self._is_current():  # or else another process has replaced it already
                    self.path.unlink()
            self._inode = None  # the new file may get the old one's number
            self.follow()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self.follow()
        inode = self._inode
        try:
            if (now := time.monotonic()) >= self._next_look:
                self._next_look = now + _LOG_LOOKED_FOR_EVERY
                if self.has_lost_its_log:
                    raise DamagedDatabaseError(f"the log of {self.path} was deleted")
            yield
        except DamagedDatabaseError:
            if inode == self._inode:
                self.start_afresh()
            raise

    def _is_current(self) -> bool:
        with suppress(FileNotFoundError):
            return self.path.stat().st_ino == self._inode
        return False

    def _creators_lock(self) -> FileLock:
        return FileLock(self._folder.path / "lock", create=True)
