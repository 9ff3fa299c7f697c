"""One load: from the tiers into the engine's blocks."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvkeep.arrays import Bytes, Keys, Mask, leading, stretches
from kvkeep.cache.job import Lane, batched
from kvkeep.cache.runtime import Runtime
from kvkeep.layout.groups import longest_hit
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.index import new_stamp
from kvkeep.tiers.tier import Tier
from kvkeep.transfer.mover import Piece

_READ_DEADLINE = 5.0  # seconds in which no read completes, after which the disk is given up on
_TRIES = 2  # a block that was evicted from memory while it was copied may still be on disk


@dataclass(eq=False)
class _Part:
    """Some blocks of a slot, and the positions in a lane that they belong at."""

    lane: Lane
    slot: Slot
    row: int
    span: range

    def piece(self, data: Bytes, blocks: int | None = None) -> Piece:
        span = self.span[:blocks]
        rows = self.slot.entry.rows(data)[self.row :][: len(span)]
        return Piece(self.lane.table[span.start : span.stop], rows)

    def within(self, needed: range) -> "_Part":
        start = max(self.span.start, needed.start)
        span = range(start, max(start, min(self.span.stop, needed.stop)))
        return _Part(self.lane, self.slot, self.row + start - self.span.start, span)


class Load:
    def __init__(self, runtime: Runtime, lanes: Sequence[Lane], start: int) -> None:
        self._runtime, self._lanes, self._start = runtime, lanes, start
        self._layout = [lane.group for lane in lanes]
        self._written = {lane: np.zeros(len(lane.keys), bool) for lane in lanes}
        self._valid = {lane: np.zeros(len(lane.keys), bool) for lane in lanes}
        self._tries = {lane: lane.addressed * _TRIES for lane in lanes}
        for lane in lanes:
            self._tries[lane][: start // lane.group.block_tokens] = 0
            targets = lane.table[self._tries[lane] > 0].tolist()
            if len(set(targets)) < len(targets):
                raise ValueError("blocks names one block twice: a load needs a block for each")
        self._length = longest_hit(self._layout, list(self._valid.values()), start)

    def run(self) -> int:
        """Returns the leading tokens that are valid in every group."""
        self._stamp = new_stamp()
        # A failed block shortens the hit, and a shorter hit may need another window or snapshot.
        while any(plan := self._plan()):
            in_memory, on_disk = plan
            copies = self._start_copies(in_memory)
            try:
                self._read(on_disk)
            finally:
                wait([copy for _, copy in copies])
            self._confirm(copies)
        self._zero_the_rest()
        if self._length:
            chain = self._chain()
            self._runtime.write_behind.touch(chain, self._stamp)
            self._runtime.saver.submit(self._runtime.memory.touch, chain, self._stamp)
        return self._length

    def _plan(self) -> tuple[list[_Part], list[_Part]]:
        """Sets the longest length that still looks possible, and returns what it lacks."""
        reachable = {lane: valid.copy() for lane, valid in self._valid.items()}
        self._length = longest_hit(self._layout, list(reachable.values()), self._start)
        found = [self._find(tier, reachable) for tier in (self._runtime.memory, self._runtime.disk)]
        if any(found):
            self._length = longest_hit(self._layout, list(reachable.values()), self._start)
        in_memory, on_disk = (
            [p for part in parts if (p := part.within(part.lane.group.needed(self._length))).span]
            for parts in found
        )
        return in_memory, on_disk

    def _find(self, tier: Tier, reachable: dict[Lane, Mask]) -> list[_Part]:
        parts = []
        for lane, known in reachable.items():
            for sought in stretches(~known & (self._tries[lane] > 0)):
                for hit in tier.locate(lane.keys[sought.start : sought.stop]):
                    if hit.slot.entry.block_bytes == lane.group.block_bytes:
                        span = sought[hit.at :][: hit.length]
                        parts.append(_Part(lane, hit.slot, hit.row, span))
                        known[span.start : span.stop] = True
        return parts

    def _start_copies(self, parts: list[_Part]) -> list[tuple[list[_Part], Future[bool]]]:
        copiers, copies = self._runtime.copiers, []
        for lane in self._lanes:
            if own := [part for part in parts if part.lane is lane]:
                sizes = [len(part.span) * lane.group.block_bytes for part in own]
                for batch in batched(own, sizes, lane.batch_bytes(sum(sizes), copiers.count)):
                    copies.append((batch, copiers.submit(self._copy, batch, urgent=True)))
        return copies

    def _copy(self, parts: list[_Part]) -> bool:
        try:
            pieces = [part.piece(self._runtime.memory.data(part.slot)) for part in parts]
        except OSError:
            return False
        parts[0].lane.scatter(pieces)
        return True

    def _confirm(self, copies: list[tuple[list[_Part], Future[bool]]]) -> None:
        ids = [part.slot.id for parts, _ in copies for part in parts]
        surviving = self._runtime.memory.surviving(ids)
        for parts, copy in copies:
            for part in parts:
                span = slice(part.span.start, part.span.stop)
                self._written[part.lane][span] = True
                self._valid[part.lane][span] = copy.result() and part.slot.id in surviving
                self._tries[part.lane][span] -= 1

    def _read(self, parts: list[_Part]) -> None:
        """Reads entries straight into the memory tier, which promotes them, as far as they fit."""
        if not parts:
            return
        memory = self._runtime.memory
        parts.sort(key=lambda part: part.slot.entry.depth)
        memory.touch(self._chain(), self._stamp)  # or promotion could evict this chain's head
        homes = memory.reserve([part.slot.entry for part in parts], self._stamp) or []
        # A read may write to the engine only if it takes its claim before the load cancels that.
        claims: list[Future[None]] = [Future() for _ in parts]
        reads = [
            self._runtime.readers.submit(self._read_one, *task)
            for task in itertools.zip_longest(parts, claims, homes)
        ]
        self._await(reads, claims)

        promoted = []
        for home, read in zip(homes, reads, strict=False):
            if read.done() and not read.cancelled() and read.result():
                promoted.append(home)
            else:  # a read that is stuck still writes there
                read.add_done_callback(partial(_release, memory, home))
        memory.publish(promoted)
        self._runtime.prepare_memory(promoted)
        for part, read, claim in zip(parts, reads, claims, strict=True):
            self._tries[part.lane][part.span.start : part.span.stop] = 0
            if not claim.cancelled():
                read.result()

    def _await(self, reads: list[Future[bool]], claims: list[Future[None]]) -> None:
        """Returns when no read can write to the engine any more."""
        pending = set(reads)
        while pending:
            done, pending = wait(pending, _READ_DEADLINE)
            if not done:
                self._runtime.faults.report("a load is cut short", "the disk does not answer")
                break
        for read, claim in zip(reads, claims, strict=True):
            if not read.done() and claim.cancel():
                read.cancel()
            else:
                wait([read])

    def _read_one(self, part: _Part, claim: Future[None], home: Slot | None) -> bool:
        """Returns whether the whole entry is now in its `home`."""
        with (
            self._runtime.faults.tolerated("a load is cut short"),
            self._buffer(part, home) as data,
        ):
            sound = self._runtime.disk.read(part.slot, data)
            blocks = leading(sound[part.row :][: len(part.span)])
            if blocks and claim.set_running_or_notify_cancel():
                span = slice(part.span.start, part.span.start + blocks)
                self._written[part.lane][span] = True
                part.lane.scatter([part.piece(data, blocks)])
                self._valid[part.lane][span] = True
            return bool(sound.all())
        return False

    @contextmanager
    def _buffer(self, part: _Part, home: Slot | None) -> Iterator[Bytes]:
        if home:
            yield self._runtime.memory.data(home)
            return
        data, give_back = self._runtime.read_staging.take(part.slot.entry.size, _READ_DEADLINE)
        try:
            yield data
        finally:
            give_back()

    def _zero_the_rest(self) -> None:
        """Stray NaNs poison attention, even in blocks that are masked out."""
        for lane in self._lanes:
            in_hit = np.arange(len(lane.keys)) < self._length // lane.group.block_tokens
            if (stray := self._written[lane] & ~(self._valid[lane] & in_hit)).any():
                zeros = np.zeros((1, lane.group.block_bytes), np.uint8)
                lane.scatter([Piece(block, zeros) for block in lane.table[stray, None]])

    def _chain(self) -> Keys:
        return np.concatenate(
            [lane.keys[: self._length // lane.group.block_tokens] for lane in self._lanes]
        )


def _release(tier: Tier, slot: Slot, _: object) -> None:
    tier.release([slot])
