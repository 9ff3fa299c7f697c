"""The files of the disk tier: their names, their recycling, and the room for them."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kvkeep.tiers.entry import Slot
from kvkeep.tiers.format import files
from kvkeep.tiers.records.locks import any_alive

SHARDS = 256
LEDGER = "ledger.db"
RECORDS_VERSION = 1
"""Raise it with any change to what a database's tables or rows mean. Entries are not affected."""

_DEFAULT_SHARE, _LARGEST_DEFAULT = 0.25, 100 << 30  # of the free space
_RESERVED_SHARE, _LARGEST_RESERVE = 0.05, 4 << 30  # of the file system, always left free
_FILE_NAME = re.compile(r"[0-7][0-9a-f]{15}\.(kv|tmp)")


class Folder:
    """An evicted file becomes a spare, and a spare the draft of a new entry.

    Overwriting it saves the file system from freeing, trimming and allocating its blocks, which
    can take longer than the write.

    Entries' paths are text: pathlib is slow, and before Python 3.12.7 never frees a file's name.
    """

    def __init__(self, store: Path) -> None:
        self.path = store / f"kvkeep-v{files.VERSION}"
        self.records = self.path / f"records-v{RECORDS_VERSION}"
        """The databases. No release opens those of another version, or takes them for damaged."""
        self.owners = self.records / "owners"
        self._spares = self.path / "spare"
        self._recycled: dict[int, str] = {}  # by the id of a draft, the name that its file had

    def create(self) -> None:
        for folder in (self.path.parent, self.path, self.records, self._spares):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def has_been_used(self) -> bool:
        """Whether a disk tier has been opened here."""
        return self.owners.exists() or any(self.scan())

    def take_over(self) -> None:
        """Removes other releases' ledgers, or raises OSError while one is open.

        Two ledgers would each spend the budget, and neither would know what the other did.
        """
        for records in set(self.path.glob("records-v*")) - {self.records}:
            if any_alive(records / self.owners.name):
                raise OSError(
                    f"another release of kvkeep is using {self.path.parent}: "
                    "wait for its processes to end, or set another KVKEEP_DIR"
                )
            for file in list(records.glob(f"{LEDGER}*")):
                file.unlink(missing_ok=True)

    def file(self, id_: int, suffix: str = "kv") -> str:
        return f"{self.path}/{(id_ >> 8) % SHARDS:02x}/{id_:016x}.{suffix}"

    def draft(self, id_: int) -> str:
        """Where an entry is written, before it gets its name."""
        path = self.file(id_, "tmp")
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        return path

    def draft_to_overwrite(self, id_: int) -> str:
        """It may read from the device, which is why `recycle` leaves this to a writer's thread."""
        path = self.draft(id_)
        if name := self._recycled.pop(id_, None):
            self._put_back(path, name)
        return path

    def name_draft(self, id_: int) -> None:
        os.rename(self.file(id_, "tmp"), self.file(id_))

    def scan(self, shards: Iterable[int] = range(SHARDS)) -> Iterator[tuple[int, str]]:
        """Every entry and draft, with its id."""
        for shard in shards:
            folder = f"{self.path}/{shard:02x}"
            with suppress(FileNotFoundError, NotADirectoryError):
                names = filter(_FILE_NAME.fullmatch, os.listdir(folder))
                yield from ((int(name[:16], 16), f"{folder}/{name}") for name in names)

    def retire(self, id_: int) -> None:
        self._recycled.pop(id_, None)
        for found in (self.file(id_), self.file(id_, "tmp")):
            with suppress(FileNotFoundError):
                os.rename(found, f"{self._spares}/{os.path.basename(found)}")
                return
            if not os.path.isdir(self._spares):
                with suppress(FileNotFoundError):
                    os.unlink(found)

    def recycle(self, new: Iterable[Slot] = (), *, any_format: bool = False) -> None:
        """Gives the spares to `new` entries, and deletes the rest."""
        takers, names = iter(new), []
        with suppress(FileNotFoundError, NotADirectoryError):
            names = os.listdir(self._spares)
        for name in names:
            spare = f"{self._spares}/{name}"
            with suppress(FileNotFoundError):  # another process took it
                if taker := next(takers, None):
                    os.rename(spare, self.draft(taker.id))
                    self._recycled[taker.id] = name
                elif any_format or self._put_back(spare, name) is False:
                    os.unlink(spare)

    def default_budget(self) -> int:
        return min(int(shutil.disk_usage(self.path).free * _DEFAULT_SHARE), _LARGEST_DEFAULT)

    def drive_bytes(self) -> int:
        return shutil.disk_usage(self.path).total

    def room(self) -> int:
        """The bytes that can be added without eating into the reserve."""
        disk = shutil.disk_usage(self.path)
        return max(disk.free - min(int(disk.total * _RESERVED_SHARE), _LARGEST_RESERVE), 0)

    def _put_back(self, path: str, name: str) -> bool | None:
        """Gives a later release's file its name again, and says whether it was one.

        None if another thread has moved the file, which may yet come back.
        """
        if later := bool(_FILE_NAME.fullmatch(name)) and files.is_later_format(path):
            os.rename(path, self.file(int(name[:16], 16)))
        return later
