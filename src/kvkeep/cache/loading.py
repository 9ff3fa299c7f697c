"""One load: from the tiers into the engine's blocks."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

import numpy as np

from kvkeep.arrays import Keys, Mask, stretches
from kvkeep.cache.job import Lane, batched
from kvkeep.cache.part import Part
from kvkeep.cache.read_through import read_through
from kvkeep.cache.runtime import Runtime
from kvkeep.layout.groups import longest_hit
from kvkeep.metrics.series import Counter
from kvkeep.tiers.tier import Tier
from kvkeep.transfer.mover import Piece

_TRIES = 2  # a block that was evicted from memory while it was copied may still be on disk

_Copies = list[tuple[list[Part], Future[bool]]]


class Load:
    def __init__(
        self, runtime: Runtime, lanes: Sequence[Lane], start: int, *, leader: bool
    ) -> None:
        """Every rank counts its bytes, but only the `leader` counts the tokens."""
        self._leader = leader
        self._served: dict[str, list[Part]] = {}
        self._runtime, self._lanes, self._start = runtime, lanes, start
        self._written = {lane: np.zeros(len(lane.keys), bool) for lane in lanes}
        self._valid = {lane: np.zeros(len(lane.keys), bool) for lane in lanes}
        self._tries = {lane: lane.addressed * _TRIES for lane in lanes}
        for lane in lanes:
            self._tries[lane][: start // lane.group.block_tokens] = 0
            targets = lane.table[self._tries[lane] > 0].tolist()
            if len(set(targets)) < len(targets):
                raise ValueError("blocks names one block twice: a load needs a block for each")
        self._length = self._longest_hit(self._valid)

    def run(self, stamp: int) -> int:
        """Returns the leading tokens that are valid in every group."""
        began = time.monotonic()
        # A failed block shortens the hit, and a shorter hit may need another window or snapshot.
        while any(plan := self._plan()):
            in_memory, on_disk = plan
            copies = self._start_copies(in_memory)
            try:
                self._read(on_disk, stamp)
            finally:
                wait([copy for _, copy in copies])
            self._confirm(copies)
            if all(self._valid[part.lane][part.span].all() for part in (*in_memory, *on_disk)):
                break
        self._zero_the_rest()
        if self._length:
            self._runtime.touch(self._chain(), stamp)
        self._record(time.monotonic() - began)
        return self._length

    def _plan(self) -> tuple[list[Part], list[Part]]:
        """Sets the longest length that still looks possible, and returns what it lacks."""
        reachable = {lane: valid.copy() for lane, valid in self._valid.items()}
        found = [self._find(tier, reachable) for tier in (self._runtime.memory, self._runtime.disk)]
        self._length = self._longest_hit(reachable)
        needed = {lane: lane.group.needed(self._length) for lane in self._lanes}
        in_memory, on_disk = (
            list(filter(None, (part.within(needed[part.lane]) for part in parts)))
            for parts in found
        )
        return in_memory, on_disk

    def _find(self, tier: Tier, reachable: dict[Lane, Mask]) -> list[Part]:
        parts = []
        for lane, known in reachable.items():
            for sought in stretches(~known & (self._tries[lane] > 0)):
                for slot, row, at, length in tier.locate(lane.keys[sought.start : sought.stop]):
                    if slot.entry.block_bytes == lane.group.block_bytes:
                        parts.append(Part(lane, slot, row, sought[at], sought[at] + length))
                        known[parts[-1].span] = True
        return parts

    def _start_copies(self, parts: list[Part]) -> _Copies:
        copiers, copies = self._runtime.copiers, []
        for lane in self._lanes:
            if own := [part for part in parts if part.lane is lane]:
                sizes = [len(part) * lane.group.block_bytes for part in own]
                for batch in batched(own, sizes, lane.batch_bytes(sum(sizes), copiers.count)):
                    copies.append((batch, copiers.submit(self._copy, batch, urgent=True)))
        return copies

    def _copy(self, parts: list[Part]) -> bool:
        try:
            pieces = [part.piece(self._runtime.memory.data(part.slot)) for part in parts]
        except OSError:
            return False
        parts[0].lane.scatter(pieces)
        return True

    def _confirm(self, copies: _Copies) -> None:
        ids = [part.slot.id for parts, _ in copies for part in parts]
        surviving = self._runtime.memory.surviving(ids)
        for parts, copy in copies:
            copied = copy.result()
            for part in parts:
                self._written[part.lane][part.span] = True
                self._valid[part.lane][part.span] = copied and part.slot.id in surviving
                self._tries[part.lane][part.span] -= 1
                if self._valid[part.lane][part.start]:
                    self._served.setdefault(self._runtime.memory.name, []).append(part)

    def _read(self, parts: list[Part], stamp: int) -> None:
        if parts:
            self._runtime.memory.touch(self._chain(), stamp)  # or promotion could evict its head
            for part in parts:
                self._tries[part.lane][part.span] = 0
            for part in filter(None, read_through(self._runtime, parts, stamp)):
                self._written[part.lane][part.span] = self._valid[part.lane][part.span] = True
                self._served.setdefault(self._runtime.disk.name, []).append(part)

    def _zero_the_rest(self) -> None:
        """Stray NaNs poison attention, even in blocks that are masked out."""
        for lane in self._lanes:
            in_hit = np.arange(len(lane.keys)) < self._length // lane.group.block_tokens
            if (stray := self._written[lane] & ~(self._valid[lane] & in_hit)).any():
                zeros = np.zeros((1, lane.group.block_bytes), np.uint8)
                lane.scatter([Piece(block, zeros) for block in lane.table[stray, None]])

    def _record(self, seconds: float) -> None:
        metrics, model, sizes = self._runtime.metrics, self._lanes[0].namespace, {}
        for tier, parts in self._served.items():
            used = (part.within(part.lane.group.needed(self._length)) for part in parts)
            if size := sum(len(part) * part.lane.group.block_bytes for part in used):
                sizes[tier] = size
        for tier, size in sizes.items():
            metrics.count(Counter.READ_BYTES, size, model, tier)
            if self._leader:
                tokens = (self._length - self._start) * size / sum(sizes.values())
                metrics.count(Counter.HIT_TOKENS, tokens, model, tier)
        if sizes:
            slowest = [tier for tier in sizes if tier != self._runtime.memory.name] or list(sizes)
            metrics.time(seconds, model, "load", slowest[-1])

    def _longest_hit(self, present: dict[Lane, Mask]) -> int:
        return longest_hit([lane.group for lane in present], list(present.values()), self._start)

    def _chain(self) -> Keys:
        return np.concatenate(
            [lane.keys[: self._length // lane.group.block_tokens] for lane in self._lanes]
        )
