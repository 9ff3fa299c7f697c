"""The disk tier: files that are never changed in place, and a ledger that they can rebuild."""

import errno
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np

from kvkeep.arrays import Bytes, Mask
from kvkeep.faults import Faults
from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import Counter
from kvkeep.policy.wear import Allowance
from kvkeep.tiers.disk import adoption
from kvkeep.tiers.disk.ledger import Ledger
from kvkeep.tiers.disk.quota import Quota, file_size
from kvkeep.tiers.entry import Entry, Selection, Slot
from kvkeep.tiers.format import files
from kvkeep.tiers.format.compression import Compression
from kvkeep.tiers.format.seal import Seal, Sealed
from kvkeep.tiers.indexing.tables import schema
from kvkeep.tiers.records.database import DamagedDatabaseError
from kvkeep.tiers.records.folder import LEDGER, SHARDS, Folder
from kvkeep.tiers.records.healing import HealingDatabase
from kvkeep.tiers.records.pins import Pins
from kvkeep.tiers.tier import Tier
from kvkeep.tiers.use import Use

_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DiskTier(Tier):
    name = "disk"
    _index: Ledger | None

    def __init__(
        self,
        store: Path,
        budget: int | None,
        seal: Seal,
        faults: Faults,
        later: Callable[..., object],
        *,
        ttl: float | None = None,
        write_limit: int | None = None,
        compress: bool | None = None,
    ) -> None:
        """`later` runs a call in the background, ahead of any write that follows."""
        super().__init__(faults, wanted=budget != 0)
        self.folder, self.seal = Folder(store), seal
        self._compression = Compression(self.name, compress)
        self._asked, self._later, self._ttl, self._write_limit = budget, later, ttl, write_limit
        self._sweeping = False
        self._database = HealingDatabase(self.folder, LEDGER, self._new_ledger, self._join)
        self._behind = False
        if self.wanted:
            with faults.tolerated("running without the disk tier"):
                self._database.follow()
        self.rebuilding = False
        if self._index:
            with self._tolerating():
                self.budget = budget or self._index.budget
                self.rebuilding = not self._index.complete

    def mend(self) -> None:
        if self.wanted and not self:
            self._database.follow()
        elif self._index and (self._index.rejoin() or self._behind):
            self._behind = False
            self._later(self._catch_up, self._index)
        super().mend()

    def reserve(self, entries: Sequence[Entry], use: Use) -> list[Slot] | None:
        slots = super().reserve(entries, use)
        if entries:
            self._recycle(slots or [])
        if self._sweeping:
            self._sweeping = False
            self._later(self._sweep, self._index)
        if slots is not None and len(slots) < len(entries):
            with self.writing():
                if self.folder.room() < file_size(entries[len(slots)].size):
                    raise OSError(errno.ENOSPC, "its disk is nearly full", str(self.folder.path))
        return slots

    def writing(self) -> AbstractContextManager[None]:
        """Tolerates a disk that is full, read-only or gone."""
        return self._faults.tolerated("cannot write to the disk tier")

    # Writing and reading come in steps, so that the threads which feed the device do nothing else.

    def prepare(self, entry: Entry, data: Bytes) -> Callable[[], Sealed]:
        return self.seal.prepare(entry, data, self._compression.shrink)

    def write(self, slot: Slot, data: Bytes, trailer: bytes) -> Slot:
        """Drafts a reserved slot's file, and returns the slot to commit. Raises OSError."""
        with self._compression.writes.timing(len(data)):
            files.write_file(self.folder.draft_to_overwrite(slot.id), data, trailer)
        return slot.resized(len(data))

    def commit(self, slots: Sequence[Slot]) -> bool:
        """Names and publishes drafts. Raises OSError."""
        for slot in slots:
            if slot.saved and self._index:
                self._index.shrink(slot)
            self.folder.name_draft(slot.id)
        return self.publish(slots)

    def read(self, slot: Slot, data: Bytes) -> bytes | None:
        """Fills `data`, which is not to be trusted until `verify` has seen the result."""
        try:
            with self._compression.reads.timing(slot.size):
                trailer = files.read_file(self.folder.file(slot.id), data[: slot.size])
            return self.seal.proof(slot.entry, trailer)
        except (OSError, ValueError) as error:
            self._report_unreadable(slot, [0], error)
            if isinstance(error, files.ForeignFileError):
                self.forget(slot, np.ones(slot.entry.blocks, bool))
            elif getattr(error, "errno", None) not in _NOT_THE_FILES_FAULT:
                self.release([slot])
            return None

    def verify(self, slot: Slot, data: Bytes, proof: bytes) -> Mask:
        """Says which blocks are sound. The others are no longer offered."""
        sound = self.seal.open(slot.entry, data, proof, slot.size)
        if not sound.all():
            self._report_unreadable(slot, np.flatnonzero(~sound).tolist(), "a checksum differs")
            if sound.any():
                self.forget(slot, ~sound)
            else:
                self.release([slot])
        return sound

    def note_read(self, slots: Sequence[Slot]) -> None:
        self._later(self._count_read, [slot.id for slot in slots])

    def expire(self) -> bool:
        if found := super().expire():
            self._recycle()
        return found

    def allowance(self) -> Allowance | None:
        """Raises OSError."""
        return self._index.allowance if self._index else None

    def report_stall(self) -> None:
        self._faults.report("a load is cut short", "the disk does not answer")

    def release(self, slots: Sequence[Slot]) -> None:
        super().release(slots)
        if slots:
            with self.writing():
                for slot in slots:  # the ledger may have lost them, or be out of reach
                    self.folder.retire(slot.id)
            self._recycle()

    def discard(self, slot: Slot) -> None:
        """Removes a damaged entry."""
        self._metrics.lose([slot.entry.key()], Reason.DAMAGED)
        self.release([slot])

    def clear(self, selection: Selection) -> int:
        freed = super().clear(selection)
        if self:
            self.folder.recycle(any_format=True)
        return freed

    def require_open(self) -> None:
        """Raises OSError if there are entries which this process cannot reach."""
        if not self and any(self.folder.scan()):
            raise OSError(f"the disk tier in {self.folder.path} does not open")

    def ledger_problem(self) -> str | None:
        try:
            return self._index.problem() if self._index else None
        except DamagedDatabaseError as error:
            return str(error)

    def rebuild(self, *, from_scratch: bool) -> None:
        """Adopts the files that the ledger lacks. Raises OSError."""
        if from_scratch:
            self._database.start_afresh()
        if self._index:
            adoption.adopt_all(self._index, self.folder)

    def _report_unreadable(self, slot: Slot, rows: list[int], cause: object) -> None:
        if self.surviving([slot.id], settled=True):  # or else it was merely evicted
            self._metrics.lose(map(slot.entry.key, rows), Reason.DAMAGED)
            path = self.folder.file(slot.id)
            self._faults.report(
                "an entry is unreadable, and will be recomputed", f"{path}: {cause}"
            )

    def _count_read(self, ids: list[int]) -> None:
        with self._tolerating():
            for slot in self._index.note_read(ids) if self._index else ():
                self._count(Counter.READ_BACK_BYTES, slot)

    def _recycle(self, new: Sequence[Slot] = ()) -> None:
        with self.writing():
            self.folder.recycle(new)

    def _new_ledger(self) -> str:
        self.folder.take_over()
        return schema(self._asked or self.folder.default_budget())

    def _join(self) -> None:
        if self._index:
            self._index.rejoin()
        else:
            self.budget = self._asked or self.folder.default_budget()
            owners = self.folder.owners
            # One drive write a day is a usual endurance rating.
            limit = self.folder.drive_bytes() if self._write_limit is None else self._write_limit
            space = partial(Quota, self.folder)
            self._index = Ledger(self._database, owners, space, self._ttl, limit, self._owe_sweep)
        self._later(self._catch_up, self._index)

    def _owe_sweep(self) -> None:
        """The ledger may lack a killed process's last files: after a power cut, or if it is new."""
        if self._index:
            self._index.owe_sweep(SHARDS)
            self._sweeping = True

    def _catch_up(self, index: Ledger) -> None:
        """Brings the ledger in line with the files, and the files in line with the budget."""
        with self._tolerating():
            # A process that names no budget must not shrink the store of one that did.
            if self._asked:
                index.set_budget(self._asked)
            else:
                index.raise_default_budget(self.folder.default_budget())
            self.budget = index.budget
            index.repin(Pins(self.folder))
            index.reclaim()
            index.reclaim_ownerless()
            if not index.complete:
                adoption.adopt_all(index, self.folder)
            if adoption.is_one_sweep(index):
                self._sweep(index)
            else:  # a process that only looks should not pay for it
                self._sweeping = bool(index.unswept)
            while index.trim():
                self._recycle()
            self._recycle()
            return
        self._behind = True

    def _sweep(self, index: Ledger) -> None:
        """Looks through a few shards with each save, so that no caller waits long."""
        self._sweeping = True  # if this fails
        with self._tolerating():
            self._sweeping = adoption.sweep_some(index, self.folder)
