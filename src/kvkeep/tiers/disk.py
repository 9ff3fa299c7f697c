"""The disk tier: immutable files, and a ledger of them that can always be rebuilt."""

import errno
import itertools
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from kvkeep import machine
from kvkeep.arrays import Bytes, Mask
from kvkeep.faults import Faults
from kvkeep.tiers import files
from kvkeep.tiers.database import DamagedDatabaseError, Database, create_database
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.index import Index, schema
from kvkeep.tiers.locks import FileLock
from kvkeep.tiers.tier import Tier

_DEFAULT_SHARE, _LARGEST_DEFAULT = 0.25, 100 << 30  # of the free space
_RESERVED_SHARE, _LARGEST_RESERVE = 0.05, 4 << 30  # of the file system, always left free
_FILE_NAME = re.compile(r"[0-7][0-9a-f]{15}\.(kv|tmp)")


class DiskTier(Tier):
    name = "disk"

    def __init__(
        self, store: Path, budget: int | None, faults: Faults, later: Callable[..., object]
    ) -> None:
        """`later` runs a call in the background."""
        super().__init__(faults)
        self.folder = store / f"kvkeep-v{files.VERSION}"
        self._ledger = self.folder / "ledger.db"
        self._asked, self._later = budget, later
        self._database = Database(self._ledger, self._follow_ledger)
        self._inode: int | None = None
        self._following = threading.Lock()
        if budget != 0:
            with faults.tolerated("running without the disk tier"):
                self._follow_ledger()
        if self._index:
            self.budget = budget or _default_budget(self.folder)
            with self._tolerating():
                self.budget = budget or self._index.budget

    def write(self, slot: Slot, data: Callable[[], Bytes], still_valid: Callable[[], bool]) -> bool:
        """Fills and publishes a reserved slot, unless the data changed while it was written."""
        path = _path(self.folder, slot.id)
        draft = path.with_suffix(".tmp")
        with self._faults.tolerated(f"cannot write to {self.folder}"):
            path.parent.mkdir(mode=0o700, exist_ok=True)
            files.write_file(draft, slot.entry, data())
            if still_valid():
                draft.rename(path)
                return self.publish([slot])
        return False

    def read(self, slot: Slot, data: Bytes) -> Mask:
        """Fills `data` and says which blocks are sound. The others are no longer offered."""
        path = _path(self.folder, slot.id)
        sound = np.zeros(slot.entry.blocks, bool)
        try:
            sound = files.read_file(path, slot.entry, data)
            if not sound.all():
                self._faults.report("an entry is damaged, and will be recomputed", path)
        except FileNotFoundError:
            pass  # evicted since it was located, or deleted by the user
        except files.NewerFormatError as error:
            self._faults.report("an entry is left alone", f"{path}: {error}")
            self._forget(slot, ~sound)
            return sound
        except ValueError as error:
            self._faults.report("an entry is damaged, and will be recomputed", f"{path}: {error}")
        except OSError as error:
            self._faults.report(f"cannot read from {self.folder}", error)
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                return sound  # says nothing about the file
        if not sound.any():
            self.release([slot])
        elif not sound.all():
            self._forget(slot, ~sound)
        return sound

    def _forget(self, slot: Slot, blocks: Mask) -> None:
        if self._index:
            with self._tolerating():
                self._index.forget(slot, blocks)

    def _follow_ledger(self) -> None:
        """Opens the ledger, and again whenever it, or the whole folder, has been replaced."""
        with suppress(FileNotFoundError):
            if self._ledger.stat().st_ino == self._inode:
                return
        with self._following:
            self._database.disconnect()
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / "lock", create=True):
                if not self._ledger.exists():
                    local = not machine.is_network_folder(self.folder)
                    script = schema(self._asked or _default_budget(self.folder))
                    create_database(self._ledger, script, shared_memory=local)
                self._inode = self._ledger.stat().st_ino
            if self._index:
                self._index.rejoin()
            else:
                self._index = Index(self._database, self.folder / "owners", self._quota)
        self._later(self._catch_up)

    def _catch_up(self) -> None:
        """Brings the ledger in line with the files, and the files in line with the budget."""
        if not (index := self._index):
            return
        with self._tolerating():
            # A process that names no budget must not shrink the store of one that did.
            if self._asked and self._asked != index.budget:
                index.set_budget(self._asked)
            if not index.complete:
                found, total = self._scan(), 0
                while batch := list(itertools.islice(found, 1024)):
                    index.adopt(batch, _Quota.charge)
                    total += sum(_on_disk(slot.entry.size) for slot in batch)
                if not self._asked and total > index.budget:  # the budget went with the ledger
                    index.set_budget(total)
                index.adopt([], _Quota.charge)
            index.reclaim()
            while not index.trim():
                pass

    def _scan(self) -> Iterator[Slot]:
        for path in self.folder.glob("??/*"):
            if not _FILE_NAME.fullmatch(path.name):
                continue
            try:
                if path.suffix == ".tmp":
                    raise ValueError("the write was cut off")
                yield Slot(int(path.stem, 16), 0, files.read_entry(path))
            except (OSError, files.NewerFormatError):
                continue
            except ValueError:
                if not self.surviving([int(path.stem, 16)]):
                    path.unlink(missing_ok=True)

    def _quota(self, budget: int, used: int | None) -> "_Quota":
        return _Quota(self.folder, budget, used or 0)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        inode = self._inode
        with super()._tolerating():
            try:
                yield
            except DamagedDatabaseError:
                with FileLock(self.folder / "lock", create=True):
                    if self._ledger.stat().st_ino == inode:
                        self._ledger.unlink()
                self._follow_ledger()
                raise


class _Quota:
    """The disk's `Space`: a sum of file sizes, kept under the budget and off the reserve."""

    def __init__(self, folder: Path, budget: int, used: int) -> None:
        self._folder, self.state = folder, used
        disk = shutil.disk_usage(folder)
        reserve = min(int(disk.total * _RESERVED_SHARE), _LARGEST_RESERVE)
        # On a disk that others have filled, new entries replace old ones but take no more.
        self._limit = min(budget, used + max(disk.free - reserve, 0))

    def take(self, size: int) -> int | None:
        if self.state + _on_disk(size) > self._limit:
            return None
        self.state += _on_disk(size)
        return 0

    def give(self, slot: Slot) -> None:
        # Inside the transaction, so that no kill leaves a file that the ledger does not count.
        path = _path(self._folder, slot.id)
        try:
            path.unlink()
        except FileNotFoundError:
            path.with_suffix(".tmp").unlink(missing_ok=True)
        self.state -= _on_disk(slot.entry.size)

    def could_hold(self, size: int) -> bool:
        return _on_disk(size) <= self._limit

    def charge(self, slot: Slot) -> None:
        self.state += _on_disk(slot.entry.size)


def _on_disk(size: int) -> int:
    return size and files.HEADER_BYTES + size


def _path(folder: Path, id_: int) -> Path:
    return folder / f"{id_ & 0xFF:02x}/{id_:016x}.kv"


def _default_budget(folder: Path) -> int:
    return min(int(shutil.disk_usage(folder).free * _DEFAULT_SHARE), _LARGEST_DEFAULT)
