"""Brings entries from disk into the engine's blocks, and into the memory tier on the way."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from kvkeep.arrays import Bytes, leading
from kvkeep.cache.part import Part
from kvkeep.cache.runtime import Runtime
from kvkeep.metrics.events import Reason
from kvkeep.tiers.entry import Slot
from kvkeep.workers import fulfil

_DEADLINE = 5.0  # seconds in which no read completes, after which the disk is given up on


def read_through(runtime: Runtime, parts: Sequence[Part], stamp: int) -> list[Part]:
    """Returns what it restored. It wrote nothing else to the engine, and never will."""
    memory = runtime.memory
    parts = sorted(parts, key=lambda part: part.slot.entry.depth)
    homes = memory.reserve([part.slot.entry for part in parts], stamp) or []
    reads = [_Read(runtime, part, home) for part, home in itertools.zip_longest(parts, homes)]

    pending = {read.restored for read in reads}
    while pending:
        done, pending = wait(pending, _DEADLINE)
        if not done:
            runtime.faults.report("a load is cut short", "the disk does not answer")
            wait([restored for restored in pending if not restored.cancel()])
            break

    late = (part for part, read in zip(parts, reads, strict=True) if read.restored.cancelled())
    runtime.metrics.lose((part.slot.entry.key(part.row) for part in late), Reason.TOO_SLOW)
    memory.publish([home for read in reads if (home := read.give_up_home())])
    return [read.restored.result() for read in reads if not read.restored.cancelled()]


class _Read:
    """One thread waits for the device, and another checks and copies what came."""

    def __init__(self, runtime: Runtime, part: Part, home: Slot | None) -> None:
        self._runtime, self._part, self._home = runtime, part, home
        self._whole = False
        self.restored: Future[Part] = Future()
        """Cancelling it, which works until the copy starts, keeps the read out of the engine."""
        self._fetched = runtime.readers.submit(self._fetch)

    def give_up_home(self) -> Slot | None:
        """The slot in the memory tier, if it holds the whole entry. If not, frees it."""
        if (home := self._home) and not self._whole:
            # A read that is stuck still writes there.
            self._fetched.add_done_callback(lambda _: self._runtime.memory.release([home]))
            return None
        return home

    def _fetch(self) -> None:
        data, checksums, give_back = None, None, None
        try:
            with self._runtime.faults.tolerated("a load is cut short"):
                if not self.restored.cancelled():
                    data, give_back = self._buffer()
                    checksums = self._runtime.disk.read(self._part.slot, data)
        finally:
            copiers = self._runtime.copiers
            copy = copiers.submit(
                fulfil, self.restored, self._restore, data, checksums, urgent=True
            )
            if give_back:
                copy.add_done_callback(lambda _: give_back())

    def _buffer(self) -> tuple[Bytes, Callable[[], None] | None]:
        if self._home:
            with suppress(OSError):  # reported by the tier; the entry just is not promoted
                return self._runtime.memory.data(self._home), None
            self._runtime.memory.release([self._home])
            self._home = None
        return self._runtime.read_staging.take(self._part.slot.entry.size, _DEADLINE)

    def _restore(self, data: Bytes | None, checksums: list[bytes] | None) -> Part:
        part = self._part
        if data is None or checksums is None:
            return part.within(range(0))
        sound = self._runtime.disk.verify(part.slot, data, checksums)
        self._whole = bool(sound.all())
        if restored := part.within(range(part.start + leading(sound[part.row :]))):
            part.lane.scatter([restored.piece(data)])
        return restored
