"""Takes entries that have room on disk through their checksum, their write and their commit."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from kvkeep import machine
from kvkeep.arrays import Bytes
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.format.seal import Sealed
from kvkeep.tiers.memory.tier import MemoryTier
from kvkeep.workers import Workers

_MOST_CHECKSUMMERS, _WRITES_IN_FLIGHT = 4, 4
_COMMITTED_AT_ONCE = 8
_GIVES_WAY_FOR = 0.1  # seconds; so endless loads delay writes, but never slow them


@dataclass
class Write:
    entry: Entry
    data: Callable[[], Bytes]
    filled: Future[bool] | None = None
    """The copy that brings the data, if that is still under way."""
    source: Slot | None = None
    """The slot in the memory tier that holds the data, unless it is staged."""
    written: Future[bool] = field(default_factory=Future)
    asked_at: float = field(default_factory=time.monotonic)


@dataclass
class _Draft:
    write: Write
    slot: Slot
    drafted: Future[Slot | None]
    committed: Future[bool]


class DiskWriter:
    def __init__(self, memory: MemoryTier, disk: DiskTier) -> None:
        self._memory, self._disk = memory, disk
        checksummers = min(machine.cores(), _MOST_CHECKSUMMERS)
        threads = {"checksum": checksummers, "write": _WRITES_IN_FLIGHT, "commit": 1}
        self._stages = [Workers(name, n if disk.wanted else 0) for name, n in threads.items()]
        self._changed = threading.Condition()
        self._loads = self._drafting = 0
        self._drafts: list[_Draft] = []

    def start(self, write: Write, slot: Slot) -> Future[bool]:
        """Resolves to whether the entry is now on disk. If not, its slot has been released."""
        checksummers, writers, _ = self._stages
        with self._changed:
            self._drafting += 1
        drafted = writers.submit(self._write, write, slot, checksummers.submit(self._seal, write))
        draft = _Draft(write, slot, drafted, Future())
        drafted.add_done_callback(partial(self._collect, draft))
        return draft.committed

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Goes around a load, which then has the cores and the device before any write."""
        with self._changed:
            self._loads += 1
        try:
            yield
        finally:
            with self._changed:
                self._loads -= 1
                if not self._loads:
                    self._changed.notify_all()

    def stop(self, timeout: float) -> None:
        for workers in self._stages:
            workers.stop(timeout)

    def _give_way(self, write: Write) -> None:
        if self._loads and write.source:  # somebody waits for a staged one's buffer
            with self._changed:
                patience = write.asked_at + _GIVES_WAY_FOR - time.monotonic()
                self._changed.wait_for(lambda: not self._loads, patience)

    def _seal(self, write: Write) -> Callable[[], Sealed] | None:
        if write.filled and not write.filled.result():
            return None
        self._give_way(write)
        return self._disk.prepare(write.entry, write.data())

    def _write(
        self, write: Write, slot: Slot, prepared: Future[Callable[[], Sealed] | None]
    ) -> Slot | None:
        with self._disk.writing():
            if sealed := prepared.result():
                self._give_way(write)
                return self._disk.write(slot, *sealed())
        return None

    def _collect(self, draft: _Draft, _: object) -> None:
        """Several share a transaction, but none waits for more than are still under way."""
        with self._changed:
            self._drafting -= 1
            self._drafts.append(draft)
            if len(self._drafts) < min(_COMMITTED_AT_ONCE, self._drafting):
                return
            drafts, self._drafts = self._drafts, []
        self._stages[-1].submit(self._commit, drafts)

    def _commit(self, drafts: Sequence[_Draft]) -> None:
        committed: set[int] = set()
        try:
            # A slot that left memory meanwhile may have given the file another entry's bytes.
            intact = self._memory.surviving([d.write.source.id for d in drafts if d.write.source])
            sound = (d for d in drafts if not d.write.source or d.write.source.id in intact)
            slots = list(filter(None, (draft.drafted.result() for draft in sound)))
            with self._disk.writing():
                if self._disk.commit(slots):
                    committed = {slot.id for slot in slots}
        finally:
            if failed := [draft.slot for draft in drafts if draft.slot.id not in committed]:
                self._disk.release(failed)
            for draft in drafts:
                draft.committed.set_result(draft.slot.id in committed)
