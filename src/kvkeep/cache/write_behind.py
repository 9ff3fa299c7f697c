"""Writes saved entries to disk behind the request's back."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from kvkeep.arrays import Bytes, as_keys
from kvkeep.faults import Faults
from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import Counter
from kvkeep.tiers.disk import DiskTier
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.memory import MemoryTier
from kvkeep.tiers.seal import Sealed
from kvkeep.tiers.use import Use
from kvkeep.workers import Workers

_STAGES = {"checksum": 2, "write": 4, "commit": 2}  # threads
_LONGEST_QUEUE = 1024  # saves that are not on disk yet
_SAFE_SHARE = 0.75  # of the memory tier


@dataclass(eq=False)
class Ticket:
    """One save's dealings with the disk."""

    namespace: bytes
    use: Use
    weight: int
    """The bytes of the whole chain, which leave memory only after this save's own entries."""
    pending: int = 1
    dropped: bool = False
    full: bool = False
    """The disk has no room for more of this chain."""
    over: Future[None] = field(default_factory=Future)


@dataclass
class Write:
    entry: Entry
    data: Callable[[], Bytes]
    filled: Future[bool] | None = None
    """The copy that brings the data, if that is still under way."""
    source: Slot | None = None
    """The slot in the memory tier that holds the data, unless it is staged."""
    written: Future[bool] = field(default_factory=Future)


class WriteBehind:
    def __init__(
        self, memory: MemoryTier, disk: DiskTier, dispatcher: Workers, faults: Faults
    ) -> None:
        """`dispatcher` has one thread, so that a chain's head gets its room before its tail."""
        self._memory, self._disk, self._dispatcher = memory, disk, dispatcher
        self._stages = [Workers(name, n if disk.wanted else 0) for name, n in _STAGES.items()]
        self._changed = threading.Condition()
        self._open: set[Ticket] = set()
        self._current: Ticket | None = None
        self._in_flight: deque[Future[None]] = deque()
        self._faults, self._metrics, self._dropped = faults, faults.metrics, 0
        self.last_progress = time.monotonic()

    def admit(self, ticket: Ticket, deadline: float) -> bool:
        """Waits until this save can no longer push an earlier one's unwritten data out of memory.

        That bounds the queue. A save that is not admitted by the deadline counts as dropped.
        """

        def has_room() -> bool:
            weight = sum(other.weight for other in self._open) + ticket.weight
            fits = not self._memory or weight <= self._memory.budget * _SAFE_SHARE
            return not self._open or (fits and len(self._open) < _LONGEST_QUEUE)

        with self._changed:
            if not self._changed.wait_for(has_room, deadline - time.monotonic()):
                if not ticket.dropped:
                    self._faults.report("saves are dropped", "the disk is not keeping up")
                self.drop(ticket)
                return False
            self._open.add(ticket)
        return True

    def promotion(self, use: Use, homes: Sequence[Slot], namespace: bytes) -> Ticket | None:
        """A ticket for a remote's entries, if the disk has time for them now."""
        weight = sum(home.entry.size for home in homes)
        ticket = Ticket(namespace, use, weight, dropped=True)  # no save, so never counted
        return ticket if self._disk and self.admit(ticket, deadline=0) else None

    def submit(self, ticket: Ticket, writes: Sequence[Write]) -> None:
        with self._changed:
            ticket.pending += len(writes)
        # In growing batches, so that the device need not wait for room to be made for them all.
        start = 0
        while not start or start < len(writes):
            stop = 2 * start + 2
            self._dispatcher.submit(self._dispatch, ticket, writes[start:stop])
            start = stop

    def finish(self, ticket: Ticket) -> None:
        """Says that an admitted save, or one of its writes, is over."""
        with self._changed:
            self.last_progress = time.monotonic()
            ticket.pending -= 1
            if ticket.pending:
                return
        ticket.over.set_result(None)
        with self._changed:
            self._open.remove(ticket)
            self._changed.notify_all()

    def touch(self, use: Use) -> None:
        if self._disk and self._dispatcher.waiting < _LONGEST_QUEUE:
            self._dispatcher.submit(self._touch, use)

    def drop(self, ticket: Ticket) -> None:
        with self._changed:
            if not ticket.dropped:
                self._dropped += 1
                self._metrics.count(Counter.DROPPED_SAVES, 1, ticket.namespace)
            ticket.dropped = True

    def barrier(self) -> Future[None]:
        """Resolves once everything submitted so far is over."""
        return self._dispatcher.submit(self._settle)

    def take_dropped(self) -> int:
        with self._changed:
            dropped, self._dropped = self._dropped, 0
        return dropped

    def give_up(self) -> None:
        """Counts every save that still waits for a stalled disk as dropped."""
        with self._changed:
            for ticket in self._open:
                self.drop(ticket)

    def stop(self, timeout: float) -> None:
        for workers in (self._dispatcher, *self._stages):
            workers.stop(timeout)

    def _settle(self) -> None:
        wait(self._in_flight)
        self._in_flight.clear()

    def _touch(self, use: Use) -> None:
        self._settle()  # only published entries can be touched
        self._disk.touch(use)

    def _dispatch(self, ticket: Ticket, writes: Sequence[Write]) -> None:
        if ticket is not self._current:
            # Only published entries can be touched, and this chain may extend the last one.
            if self._current and self._current.use.stamp != ticket.use.stamp:
                self._settle()
            self._disk.touch(ticket.use)
            self._current = ticket
        stored = self._disk.contains(as_keys(b"".join(write.entry.keys for write in writes)))
        needed = []
        for write in writes:
            if stored[: write.entry.blocks].all():
                self._conclude(ticket, write, written=True)
            else:
                needed.append(write)
            stored = stored[write.entry.blocks :]
        entries = [] if ticket.full else [write.entry for write in needed]
        if (slots := self._disk.reserve(entries, ticket.use)) is None:
            self.drop(ticket)
            slots = []
        while self._in_flight and self._in_flight[0].done():
            self._in_flight.popleft()
        checksummers, writers, committers = self._stages
        for write, slot in zip(needed, slots, strict=False):
            prepared = checksummers.submit(self._checksum, write)
            draft = writers.submit(self._write, slot, prepared)
            self._in_flight.append(committers.submit(self._commit, ticket, write, slot, draft))
        for write in needed[len(slots) :]:
            ticket.full = True
            self._conclude(ticket, write, written=False)

    def _checksum(self, write: Write) -> Callable[[], Sealed] | None:
        if write.filled and not write.filled.result():
            return None
        return self._disk.prepare(write.entry, write.data())

    def _write(self, slot: Slot, prepared: Future[Callable[[], Sealed] | None]) -> Slot | None:
        sealed = prepared.result()
        return self._disk.write(slot, *sealed()) if sealed else None

    def _commit(
        self, ticket: Ticket, write: Write, slot: Slot, drafted: Future[Slot | None]
    ) -> None:
        written = False
        try:
            with self._disk.writing():
                # A slot that left memory meanwhile may have given the file another entry's bytes.
                if (draft := drafted.result()) and (
                    write.source is None or self._memory.surviving([write.source.id])
                ):
                    written = self._disk.commit(draft)
        finally:
            if not written:
                self._disk.release([slot])
                self._metrics.lose([write.entry.key()], Reason.DROPPED)
                self.drop(ticket)
            self._conclude(ticket, write, written)

    def _conclude(self, ticket: Ticket, write: Write, written: bool) -> None:
        if write.filled:
            wait([write.filled])  # a staging buffer is reused as soon as `written` resolves
        write.written.set_result(written)
        self.finish(ticket)
