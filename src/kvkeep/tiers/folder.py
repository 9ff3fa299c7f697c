"""The files of the disk tier: their names, their recycling, and the space that they take."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kvkeep.tiers import files
from kvkeep.tiers.entry import Slot

SHARDS = 256

_DEFAULT_SHARE, _LARGEST_DEFAULT = 0.25, 100 << 30  # of the free space
_RESERVED_SHARE, _LARGEST_RESERVE = 0.05, 4 << 30  # of the file system, always left free
_FILE_NAME = re.compile(r"[0-7][0-9a-f]{15}\.(kv|tmp)")


class Folder:
    """An evicted file becomes a spare, and a spare the draft of a new entry.

    Overwriting it saves the file system from freeing, trimming and allocating its blocks, which
    can take longer than the write.
    """

    def __init__(self, store: Path) -> None:
        self.path = store / f"kvkeep-v{files.VERSION}"
        self._spares = self.path / "spare"

    def create(self) -> None:
        for folder in (self.path.parent, self.path, self._spares):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def file(self, id_: int) -> Path:
        return self.path / f"{(id_ >> 8) % SHARDS:02x}/{id_:016x}.kv"

    def draft(self, id_: int) -> Path:
        """Where an entry is written, before it gets its name."""
        path = self.file(id_).with_suffix(".tmp")
        path.parent.mkdir(mode=0o700, exist_ok=True)
        return path

    def scan(self, shards: Iterable[int] = range(SHARDS)) -> Iterator[tuple[int, str]]:
        """Every entry and draft, with its id. Paths are text, which is far cheaper to make."""
        for shard in shards:
            folder = f"{self.path}/{shard:02x}"
            with suppress(FileNotFoundError, NotADirectoryError):
                names = filter(_FILE_NAME.fullmatch, os.listdir(folder))
                yield from ((int(name[:16], 16), f"{folder}/{name}") for name in names)

    def retire(self, id_: int) -> None:
        path = self.file(id_)
        for found in (path, path.with_suffix(".tmp")):
            with suppress(FileNotFoundError):
                found.rename(self._spares / found.name)
                return
            found.unlink(missing_ok=True)  # if it was the folder of spares that was missing

    def recycle(self, new: Iterable[Slot] = (), *, any_format: bool = False) -> None:
        """Gives the spares to `new` entries, and deletes the rest. A later release's go back."""
        takers = iter(new)
        for spare in self._spares.glob("*"):
            with suppress(FileNotFoundError):  # another process took it
                if not any_format and _is_a_later_releases(spare):
                    spare.rename(self.file(int(spare.stem, 16)))
                elif taker := next(takers, None):
                    spare.rename(self.draft(taker.id))
                else:
                    spare.unlink()

    def default_budget(self) -> int:
        return min(int(shutil.disk_usage(self.path).free * _DEFAULT_SHARE), _LARGEST_DEFAULT)

    def drive_bytes(self) -> int:
        return shutil.disk_usage(self.path).total

    def room(self) -> int:
        """The bytes that can be added without eating into the reserve."""
        disk = shutil.disk_usage(self.path)
        return max(disk.free - min(int(disk.total * _RESERVED_SHARE), _LARGEST_RESERVE), 0)


class Quota:
    """The disk's `Space`: a sum of file sizes."""

    def __init__(self, folder: Folder, budget: int, used: int | None) -> None:
        self._folder, self.state = folder, used or 0
        # On a disk that others have filled, new entries replace old ones but take no more.
        self._limit = min(budget, self.state + folder.room())

    @property
    def exceeded(self) -> bool:
        return self.state > self._limit

    def take(self, size: int) -> int | None:
        if self.state + file_size(size) > self._limit:
            return None
        self.state += file_size(size)
        return 0

    def give(self, slot: Slot) -> None:
        # Inside the transaction, so that no kill leaves an entry that the ledger does not count.
        self._folder.retire(slot.id)
        self.state -= file_size(slot.size)

    def scrap(self, size: int) -> int:
        return 0  # files leave no holes

    def could_hold(self, size: int) -> bool:
        return file_size(size) <= self._limit

    def charge(self, slot: Slot) -> None:
        self.state += file_size(slot.size)

    def refund(self, size: int) -> None:
        self.state -= size


def file_size(entry_size: int) -> int:
    return entry_size + files.TRAILER_BYTES


def _is_a_later_releases(path: Path) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name)) and files.is_later_format(path)
