"""Writes saved entries to disk behind the request's back."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

from kvkeep.arrays import as_keys, first_half
from kvkeep.cache.background.disk_writer import DiskWriter, Write
from kvkeep.faults import Faults
from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import Counter
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.memory.tier import MemoryTier
from kvkeep.tiers.use import Use
from kvkeep.workers import Workers, fulfil

_LONGEST_QUEUE = 1024  # saves that are not on disk yet
_SAFE_SHARE = 0.75  # of the memory tier
_RESERVED_AT_ONCE = 32  # entries; the device need not wait until there is room for a whole save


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


class WriteBehind:
    def __init__(
        self, memory: MemoryTier, disk: DiskTier, dispatcher: Workers, faults: Faults
    ) -> None:
        """`dispatcher` has one thread, so that a chain's head gets its room before its tail."""
        self._memory, self._disk, self._dispatcher = memory, disk, dispatcher
        self.writer = DiskWriter(memory, disk)
        self._changed = threading.Condition()
        self._open: set[Ticket] = set()
        self._current: Ticket | None = None
        self._in_flight: deque[tuple[int, Future[None]]] = deque()  # by first block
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
        # Even with no write, one dispatch must mark the chain as used on disk.
        for start in range(0, max(len(writes), 1), _RESERVED_AT_ONCE):
            batch = writes[start : start + _RESERVED_AT_ONCE]
            self._dispatcher.submit(self._dispatch, ticket, batch)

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
        self._dispatcher.stop(timeout)
        self.writer.stop(timeout)

    def _settle(self) -> None:
        wait([over for _, over in self._in_flight])
        self._in_flight.clear()

    def _touch(self, use: Use) -> None:
        while self._in_flight and self._in_flight[0][1].done():
            self._in_flight.popleft()
        # Only published entries can be found and touched, and some of this chain's may not be.
        if self._in_flight:
            chain = set(use.chain[:, 0].tolist())
            wait([over for block, over in self._in_flight if block in chain])
        self._disk.touch(use)

    def _dispatch(self, ticket: Ticket, writes: Sequence[Write]) -> None:
        if ticket is not self._current:
            self._touch(ticket.use)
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
        for write, slot in zip(needed, slots, strict=False):
            over: Future[None] = Future()
            self._in_flight.append((first_half(write.entry.keys), over))
            committed = self.writer.start(write, slot)
            committed.add_done_callback(partial(fulfil, over, self._after_commit, ticket, write))
        for write in needed[len(slots) :]:
            ticket.full = True
            self._conclude(ticket, write, written=False)

    def _after_commit(self, ticket: Ticket, write: Write, committed: Future[bool]) -> None:
        if not committed.result():
            self._metrics.lose([write.entry.key()], Reason.DROPPED)
            self.drop(ticket)
        self._conclude(ticket, write, committed.result())

    def _conclude(self, ticket: Ticket, write: Write, written: bool) -> None:
        if write.filled:
            wait([write.filled])  # a staging buffer is reused as soon as `written` resolves
        write.written.set_result(written)
        self.finish(ticket)
