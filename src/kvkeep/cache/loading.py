"""One load: from the tiers into the engine's blocks."""

import itertools
import math
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait

import numpy as np

from kvkeep.arrays import Ints, Mask, stretches
from kvkeep.cache.background.requests import Step
from kvkeep.cache.background.sources import Source
from kvkeep.cache.job import Lane, batched
from kvkeep.cache.part import Part, parts_in
from kvkeep.cache.read_through import read_through
from kvkeep.cache.runtime import Runtime
from kvkeep.layout.groups import longest_hit
from kvkeep.metrics.series import Counter
from kvkeep.policy import pace
from kvkeep.tiers.records.journal import Errand
from kvkeep.tiers.remote.tier import RemoteTier
from kvkeep.tiers.tier import Tier
from kvkeep.tiers.use import Use
from kvkeep.transfer.mover import Piece

_TRIES = 2  # in each tier, since another entry may hold a block whose first one is lost
_LEAST_HEAD_BYTES = 32 << 20  # any less would take no longer than locating it


class Load:
    def __init__(
        self,
        runtime: Runtime,
        lanes: Sequence[Lane],
        step: Step,
        start: int = 0,
        *,
        leader: bool,
        bypassed: Collection[str] = (),
    ) -> None:
        """Every rank counts its bytes, but only the `leader` counts the tokens."""
        self._leader, self._step, self._bypassed = leader, step, bypassed
        self._stamp = step.stamp()
        self._awaited = any(lane.mover for lane in lanes)  # a prefetch has none
        self._copies: dict[Future[bool], list[Part]] = {}  # from memory, and not yet confirmed
        self._served: dict[str, list[Part]] = {}
        self._runtime, self._lanes, self._start = runtime, lanes, start
        self._written = {lane: np.zeros(len(lane.keys), bool) for lane in lanes}
        self._valid = {lane: np.zeros(len(lane.keys), bool) for lane in lanes}
        self._wanted = {lane: lane.addressed for lane in lanes}
        self._tries: dict[tuple[str, Lane], Ints] = {}
        for lane, wanted in self._wanted.items():
            wanted[: start // lane.group.block_tokens] = False
            targets = lane.table[wanted].tolist()
            if len(set(targets)) < len(targets):
                raise ValueError("blocks names one block twice: a load needs a block for each")
        self._length = self._longest_hit(self._valid)

    def run(self) -> int:
        """Returns the leading tokens that are valid in every group."""
        began = time.monotonic()
        self.fetch()
        self._record(time.monotonic() - began)
        return self._length

    def fetch(self) -> int:
        """The same, without counting it as a hit."""
        self._runtime.begin(self._step)
        try:
            self._start_copies(self._head())
            # A failed block shortens the hit, and a shorter one may need another window or state.
            while any(plan := self._plan()) or self._copies:
                in_memory, *slower = plan
                self._start_copies(in_memory)
                for source, parts in zip(self._runtime.sources, slower, strict=False):
                    self._read(source, parts)
                self._confirm()
                if self._longest_hit(self._valid) >= self._length:
                    break
        finally:
            wait(self._copies)
        self._zero_the_rest()
        if self._length:
            self._runtime.touch(self._step.head(self._length))
        return self._length

    def _head(self) -> list[Part]:
        """What a long load can begin with, while the rest is being located."""
        (lane, *others), memory = self._lanes, self._runtime.memory
        if others or lane.group.kind.reach is not None:
            return []  # what is needed depends on where the hit ends
        sought = self._sought(memory.name, lane, self._valid[lane])
        if (blocks := int(sought.sum()) // 4) * lane.group.block_bytes < _LEAST_HEAD_BYTES:
            return []
        sought[self._start // lane.group.block_tokens + blocks :] = False
        return parts_in(memory, lane, sought)

    def _plan(self) -> list[list[Part]]:
        """Sets the longest length that still looks possible, and returns what it lacks, by tier."""
        runtime, reachable = self._runtime, {lane: v.copy() for lane, v in self._valid.items()}
        for part in itertools.chain.from_iterable(self._copies.values()):
            reachable[part.lane][part.span] = True
        found = [self._find(tier, reachable) for tier in (runtime.memory, runtime.disk)]
        self._length = self._longest_hit(reachable)
        remote = runtime.remote
        at_stake = remote and self._longest_hit(self._wanted) - self._length
        if remote and at_stake and remote.name not in self._bypassed:
            found.append(self._search(remote, reachable, at_stake))
            self._length = self._longest_hit(reachable)
        needed = self._needed()
        return [
            list(filter(None, (part.within(needed[part.lane]) for part in parts)))
            for parts in found
        ]

    def _sought(self, tier: str, lane: Lane, known: Mask) -> Mask:
        tries = self._tries.setdefault((tier, lane), self._wanted[lane] * _TRIES)
        sought: Mask = ~known & (tries > 0) & (tier not in self._bypassed)
        return sought

    def _find(self, tier: Tier, reachable: dict[Lane, Mask]) -> list[Part]:
        parts = []
        for lane, known in reachable.items() if tier else ():
            for part in parts_in(tier, lane, self._sought(tier.name, lane, known)):
                parts.append(part)
                known[part.span] = True
        return parts

    def _search(self, remote: RemoteTier, reachable: dict[Lane, Mask], at_stake: int) -> list[Part]:
        searches = {ln: ln.search(self._sought(remote.name, ln, k)) for ln, k in reachable.items()}
        if self._awaited:
            self._runtime.pacer.search(remote, list(searches.values()), at_stake, recall=True)
        else:
            remote.find(list(searches.values()), recall=True)
        parts = []
        for lane, search in searches.items():
            for slot, row, at, length in search.hits:
                whole = Part(lane, slot, row, at, at + length)
                for sought in stretches(search.sought[whole.span]):
                    parts.append(whole.within(range(at + sought.start, at + sought.stop)))
            reachable[lane] |= search.found & search.sought
        return parts

    def _start_copies(self, parts: list[Part]) -> None:
        copiers = self._runtime.copiers
        for lane in self._lanes:
            if own := [part for part in parts if part.lane is lane]:
                sizes = [len(part) * lane.group.block_bytes for part in own]
                for batch in batched(own, sizes, lane.batch_bytes(sum(sizes), copiers.count)):
                    self._copies[copiers.submit(self._copy, batch, urgent=True)] = batch
        for part in parts:
            self._written[part.lane][part.span] = True
            self._tries[self._runtime.memory.name, part.lane][part.span] -= 1

    def _copy(self, parts: list[Part]) -> bool:
        try:
            pieces = [part.piece(self._runtime.memory.data(part.slot)) for part in parts]
        except OSError:
            return False
        parts[0].lane.scatter(pieces)
        return True

    def _confirm(self) -> None:
        wait(self._copies)
        copied = [part for copy, parts in self._copies.items() if copy.result() for part in parts]
        self._copies.clear()
        surviving = self._runtime.memory.surviving([part.slot.id for part in copied])
        for part in copied:
            if part.slot.id in surviving:
                self._valid[part.lane][part.span] = True
                self._served.setdefault(self._runtime.memory.name, []).append(part)

    def _read(self, source: Source, parts: list[Part]) -> None:
        if not parts:
            return
        runtime, tier, lane = self._runtime, source.tier.name, parts[0].lane
        began = time.monotonic()
        for part in parts:
            self._tries[tier, part.lane][part.span] -= 1
        # A hit ends where this tier fails it.
        first = max(min(part.start * part.lane.group.block_tokens for part in parts), self._start)
        at_stake = self._length - (first if lane.group.kind.reach is None else self._start)
        recompute = runtime.pacer.recompute_seconds(lane.shelf.model, at_stake)
        deadline = began + pace.deadline(recompute) if self._awaited else math.inf
        use = Use(self._step.head(self._length).chain, self._stamp)  # it cannot wait for an outlook
        restored, cut = read_through(runtime, source, parts, use, deadline)
        if self._awaited:
            late = cut or pace.is_late(time.monotonic() - began, recompute)
            runtime.pacer.note(Errand(lane.shelf.model, tier, "load"), late=late)
        if cut:  # trying again would only be later still
            self._bypassed = {*self._bypassed, tier}
        for part in filter(None, restored):
            self._written[part.lane][part.span] = self._valid[part.lane][part.span] = True
            self._served.setdefault(tier, []).append(part)
        if source.tier is runtime.disk:
            runtime.disk.note_read([part.slot for part in restored if part])

    def _zero_the_rest(self) -> None:
        """Stray NaNs poison attention, even in blocks that are masked out."""
        for lane in self._lanes:
            in_hit = np.arange(len(lane.keys)) < self._length // lane.group.block_tokens
            if (stray := self._written[lane] & ~(self._valid[lane] & in_hit)).any():
                zeros = np.zeros((1, lane.group.block_bytes), np.uint8)
                lane.scatter([Piece(block, zeros) for block in lane.table[stray, None]])

    def _record(self, seconds: float) -> None:
        metrics, model, sizes = self._runtime.metrics, self._lanes[0].namespace, {}
        needed = self._needed()
        for tier, parts in self._served.items():
            used = (part.within(needed[part.lane]) for part in parts)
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

    def _needed(self) -> dict[Lane, range]:
        return {lane: lane.group.needed(self._length) for lane in self._lanes}

    def _longest_hit(self, present: dict[Lane, Mask]) -> int:
        return longest_hit([lane.group for lane in present], list(present.values()), self._start)
