"""Brings entries from a slow tier into the engine's blocks, and into faster tiers on the way."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from kvkeep.arrays import Bytes, leading
from kvkeep.cache.background.disk_writer import Write
from kvkeep.cache.background.sources import Source
from kvkeep.cache.background.write_behind import Ticket
from kvkeep.cache.part import Part
from kvkeep.cache.runtime import Runtime
from kvkeep.metrics.events import Reason
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.use import Use
from kvkeep.workers import fulfil

_STAGING_WAIT = 5.0  # seconds


def read_through(
    runtime: Runtime, source: Source, parts: Sequence[Part], use: Use, deadline: float
) -> tuple[list[Part], bool]:
    """Returns what it restored by the `deadline`, and whether it had to give up on the rest.

    It wrote nothing else to the engine, and never will.
    """
    memory, write_behind = runtime.memory, runtime.write_behind
    memory.touch(use)  # or promotion could evict the chain's head
    parts = sorted(parts, key=lambda part: part.slot.entry.depth)
    homes = memory.reserve([part.slot.entry for part in parts], use) or []
    ticket = None
    if source.tier is runtime.remote:
        ticket = write_behind.promotion(use, homes, parts[0].lane.namespace)
    try:
        placed = itertools.zip_longest(parts, homes)
        reads = [_Read(runtime, source, part, home, ticket) for part, home in placed]
        _wait_for(reads, source, deadline)
        promoted = [home for read in reads if (home := read.give_up_home())]
        memory.publish(promoted)
        if ticket and promoted:
            writes = [Write(s.entry, partial(memory.data, s), source=s) for s in promoted]
            write_behind.submit(ticket, writes)
    finally:
        if ticket:
            write_behind.finish(ticket)
    late = [read.part for read in reads if read.restored.cancelled()]
    runtime.metrics.lose((part.slot.entry.key(part.row) for part in late), Reason.TOO_SLOW)
    return [read.restored.result() for read in reads if not read.restored.cancelled()], bool(late)


def _wait_for(reads: Sequence["_Read"], source: Source, deadline: float) -> None:
    sizes = {read.restored: read.part.slot.entry.size for read in reads}
    pending, total, began = set(sizes), sum(sizes.values()), time.monotonic()
    while pending:
        arrived = total - sum(sizes[restored] for restored in pending)
        now = time.monotonic()
        patience = source.patience(now - began, arrived, total)
        done, pending = wait(pending, min(patience, deadline - now))
        if pending and (not done or time.monotonic() >= deadline):
            if patience < deadline - now and not done:  # a stall, not merely a lost race
                source.give_up()
            wait([restored for restored in pending if not restored.cancel()])
            break


class _Read:
    """One thread waits for the device, and another checks and copies what came."""

    def __init__(
        self, runtime: Runtime, source: Source, part: Part, home: Slot | None, ticket: Ticket | None
    ) -> None:
        """With a `ticket`, an entry that has no home in memory goes to the disk."""
        self._runtime, self._source, self.part, self._home = runtime, source, part, home
        self._ticket, self._whole = ticket, False
        self._written: Future[bool] | None = None
        self.restored: Future[Part] = Future()
        """Cancelling it, which works until the copy starts, keeps the read out of the engine."""
        self._fetched = source.readers.submit(self._fetch)

    def give_up_home(self) -> Slot | None:
        """The slot in the memory tier, if it holds the whole entry. If not, frees it."""
        if (home := self._home) and not self._whole:
            # A read that is stuck still writes there.
            self._fetched.add_done_callback(lambda _: self._runtime.memory.release([home]))
            return None
        return home

    def _fetch(self) -> None:
        data, proof, give_back = None, None, None
        try:
            with self._runtime.faults.tolerated("a load is cut short"):
                if not self.restored.cancelled():
                    data, give_back = self._buffer()
                    proof = self._source.read(self.part, data)
        finally:
            copiers = self._runtime.copiers
            copy = copiers.submit(fulfil, self.restored, self._restore, data, proof, urgent=True)
            if give_back:
                copy.add_done_callback(
                    lambda done: (self._written or done).add_done_callback(lambda _: give_back())
                )

    def _buffer(self) -> tuple[Bytes, Callable[[], None] | None]:
        if self._home:
            with suppress(OSError):  # reported by the tier; the entry just is not promoted
                return self._runtime.memory.data(self._home), None
            self._runtime.memory.release([self._home])
            self._home = None
        return self._source.staging.take(self.part.slot.entry.size, _STAGING_WAIT)

    def _restore(self, data: Bytes | None, proof: bytes | None) -> Part:
        part = self.part
        if data is None or proof is None:
            return part.within(range(0))
        sound = self._source.verify(part, data, proof)
        self._whole = bool(sound.all())
        if restored := part.within(range(part.start + leading(sound[part.row :]))):
            part.lane.scatter([restored.piece(data)])
        if self._ticket and self._whole and not self._home:
            write = Write(part.slot.entry, lambda: data)
            self._written = write.written
            self._runtime.write_behind.submit(self._ticket, [write])
        return restored
