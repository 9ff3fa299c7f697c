"""The disk tier: files that are never changed in place, and a ledger that they can rebuild."""

import errno
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from kvkeep import machine
from kvkeep.arrays import Bytes, Mask
from kvkeep.faults import Faults
from kvkeep.tiers import files
from kvkeep.tiers.database import DamagedDatabaseError, Database, create_database
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.folder import Folder, Quota, file_size
from kvkeep.tiers.index import Index, schema
from kvkeep.tiers.locks import FileLock
from kvkeep.tiers.tier import Tier

_ADOPTED_AT_ONCE = 1024
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DiskTier(Tier):
    name = "disk"

    def __init__(
        self, store: Path, budget: int | None, faults: Faults, later: Callable[..., object]
    ) -> None:
        """`later` runs a call in the background, ahead of any write that follows."""
        super().__init__(faults)
        self._folder = Folder(store)
        self._ledger = self._folder.path / "ledger.db"
        self._asked, self._later = budget, later
        self._database = Database(self._ledger, self._follow_ledger)
        self._inode: int | None = None
        self._following = threading.Lock()
        if budget != 0:
            with faults.tolerated("running without the disk tier"):
                self._follow_ledger()
                self.budget = budget or self._folder.default_budget()
        if self._index and not budget:
            with self._tolerating():
                self.budget = self._index.budget

    def reserve(self, entries: Sequence[Entry], stamp: int) -> list[Slot] | None:
        slots = super().reserve(entries, stamp)
        if entries:
            self._recycle(slots or [])
        return slots

    def writing(self) -> AbstractContextManager[None]:
        """Tolerates a disk that is full, read-only or gone."""
        return self._faults.tolerated(f"cannot write to {self._folder.path}")

    # Writing and reading come in steps, so that the threads which feed the device do nothing else.

    def write(self, slot: Slot, data: Bytes, trailer: bytes) -> None:
        """Drafts a reserved slot's file. Raises OSError."""
        files.write_file(self._folder.draft(slot.id), data, trailer)

    def commit(self, slot: Slot) -> bool:
        """Names and publishes a draft. Raises OSError."""
        self._folder.draft(slot.id).rename(self._folder.file(slot.id))
        return self.publish([slot])

    def read(self, slot: Slot, data: Bytes) -> list[bytes] | None:
        """Fills `data`, which is not to be trusted until `verify` has seen the result."""
        try:
            return files.read_file(self._folder.file(slot.id), slot.entry, data)
        except (OSError, ValueError) as error:
            self._report_unreadable(slot, error)
            if isinstance(error, files.NewerFormatError):
                self.forget(slot, np.ones(slot.entry.blocks, bool))
            elif getattr(error, "errno", None) not in _NOT_THE_FILES_FAULT:
                self.release([slot])
            return None

    def verify(self, slot: Slot, data: Bytes, checksums: list[bytes]) -> Mask:
        """Says which blocks are sound. The others are no longer offered."""
        sound = files.sound_blocks(slot.entry, data, checksums)
        if not sound.all():
            self._report_unreadable(slot, "a checksum differs")
            if sound.any():
                self.forget(slot, ~sound)
            else:
                self.release([slot])
        return sound

    def release(self, slots: Sequence[Slot]) -> None:
        super().release(slots)
        if slots:
            self._recycle()

    def clear(self, namespaces: Sequence[bytes] | None) -> None:
        super().clear(namespaces)
        if self:
            self._folder.recycle()

    def _report_unreadable(self, slot: Slot, cause: object) -> None:
        if self.surviving([slot.id]):  # or else it was merely evicted during the read
            path = self._folder.file(slot.id)
            self._faults.report(
                "an entry is unreadable, and will be recomputed", f"{path}: {cause}"
            )

    def _recycle(self, new: Sequence[Slot] = ()) -> None:
        with self.writing():
            self._folder.recycle(new)

    def _follow_ledger(self) -> None:
        """Opens the ledger, and again whenever it, or the whole folder, has been replaced."""
        with suppress(FileNotFoundError):
            if self._ledger.stat().st_ino == self._inode:
                return
        with self._following:
            self._database.disconnect()
            self._folder.create()
            with self._ledger_lock():
                if not self._ledger.exists():
                    local = not machine.is_network_folder(self._folder.path)
                    script = schema(self._asked or self._folder.default_budget())
                    create_database(self._ledger, script, shared_memory=local)
                self._inode = self._ledger.stat().st_ino
            if self._index:
                self._index.rejoin()
            else:
                owners = self._folder.path / "owners"
                self._index = Index(self._database, owners, partial(Quota, self._folder))
        self._later(self._catch_up, self._index)

    def _catch_up(self, index: Index) -> None:
        """Brings the ledger in line with the files, and the files in line with the budget."""
        with self._tolerating():
            # A process that names no budget must not shrink the store of one that did.
            if self._asked and self._asked != index.budget:
                index.set_budget(self._asked)
            if not index.complete:
                found, total = self._stored_entries(), 0
                while batch := list(itertools.islice(found, _ADOPTED_AT_ONCE)):
                    index.adopt(batch, Quota.charge)
                    total += sum(file_size(slot.entry.size) for slot in batch)
                if not self._asked and total > index.budget:  # the budget went with the ledger
                    index.set_budget(total)
                index.adopt([], Quota.charge)
            index.reclaim()
            while index.trim(lambda quota: quota.exceeded):
                self._recycle()
            self._recycle()

    def _stored_entries(self) -> Iterator[Slot]:
        for id_, path in self._folder.scan():
            try:
                if path != self._folder.file(id_):
                    raise ValueError("the write was cut off")
                yield Slot(id_, 0, files.read_entry(path))
            except (OSError, files.NewerFormatError):
                continue
            except ValueError:
                if not self.surviving([id_]):
                    path.unlink(missing_ok=True)

    def _ledger_lock(self) -> FileLock:
        return FileLock(self._folder.path / "lock", create=True)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        inode = self._inode
        with super()._tolerating():
            try:
                yield
            except DamagedDatabaseError:
                with self._ledger_lock():
                    if self._ledger.stat().st_ino == inode:
                        self._ledger.unlink()
                self._inode = None  # the new ledger may get the old one's number
                self._follow_ledger()
                raise
