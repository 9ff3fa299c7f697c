"""The files of the disk tier: their names, their recycling, and the room for them."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kvkeep.tiers.entry import Slot
from kvkeep.tiers.format import files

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


def _is_a_later_releases(path: Path) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name)) and files.is_later_format(path)
