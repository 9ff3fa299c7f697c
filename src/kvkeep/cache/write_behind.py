"""Writes saved entries to disk behind the request's back."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from kvkeep.arrays import Bytes, Keys, as_keys
from kvkeep.tiers.disk import DiskTier
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.memory import MemoryTier
from kvkeep.workers import Workers

_WRITES_IN_FLIGHT = 6
_LONGEST_QUEUE = 1024  # saves that are not on disk yet
_SAFE_SHARE = 0.75  # of the memory tier


@dataclass(eq=False)
class Ticket:
    """One save's dealings with the disk."""

    chain: Keys
    stamp: int
    weight: int
    """The bytes of the whole chain, which leave memory only after this save's own entries."""
    pending: int = 1
    dropped: bool = False
    full: bool = False
    """The disk has no room for more of this chain."""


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
    def __init__(self, memory: MemoryTier, disk: DiskTier, dispatcher: Workers) -> None:
        """`dispatcher` has one thread, so that a chain's head gets its room before its tail."""
        self._memory, self._disk, self._dispatcher = memory, disk, dispatcher
        self._io = Workers("write", _WRITES_IN_FLIGHT if disk else 0)
        self._changed = threading.Condition()
        self._open: set[Ticket] = set()
        self._current: Ticket | None = None
        self._in_flight: list[Future[None]] = []
        self._dropped = 0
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
                self.drop(ticket)
                return False
            self._open.add(ticket)
        return True

    def submit(self, ticket: Ticket, writes: Sequence[Write]) -> None:
        with self._changed:
            ticket.pending += len(writes)
        self._dispatcher.submit(self._dispatch, ticket, writes)

    def finish(self, ticket: Ticket) -> None:
        """Says that an admitted save, or one of its writes, is over."""
        with self._changed:
            self.last_progress = time.monotonic()
            ticket.pending -= 1
            if not ticket.pending:
                self._open.remove(ticket)
                self._changed.notify_all()

    def touch(self, chain: Keys, stamp: int) -> None:
        if self._disk and self._dispatcher.waiting < _LONGEST_QUEUE:
            self._dispatcher.submit(self._disk.touch, chain, stamp)

    def drop(self, ticket: Ticket) -> None:
        with self._changed:
            self._dropped += not ticket.dropped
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
        self._dispatcher.stop(timeout)
        self._io.stop(timeout)

    def _settle(self) -> None:
        wait(self._in_flight)
        self._in_flight.clear()

    def _dispatch(self, ticket: Ticket, writes: Sequence[Write]) -> None:
        if ticket is not self._current:
            # Only published entries can be touched, and this chain may extend the last one.
            self._settle()
            self._disk.touch(ticket.chain, ticket.stamp)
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
        if (slots := self._disk.reserve(entries, ticket.stamp)) is None:
            self.drop(ticket)
            slots = []
        for write, slot in zip(needed, slots, strict=False):
            self._in_flight.append(self._io.submit(self._write, ticket, write, slot))
        for write in needed[len(slots) :]:
            ticket.full = True
            self._conclude(ticket, write, written=False)

    def _write(self, ticket: Ticket, write: Write, slot: Slot) -> None:
        def still_valid() -> bool:
            return write.source is None or bool(self._memory.surviving([write.source.id]))

        written = False
        try:
            if write.filled is None or write.filled.result():
                written = self._disk.write(slot, write.data, still_valid)
        finally:
            if not written:
                self._disk.release([slot])
                self.drop(ticket)
            self._conclude(ticket, write, written)

    def _conclude(self, ticket: Ticket, write: Write, written: bool) -> None:
        if write.filled:
            wait([write.filled])  # a staging buffer is reused as soon as `written` resolves
        write.written.set_result(written)
        self.finish(ticket)
