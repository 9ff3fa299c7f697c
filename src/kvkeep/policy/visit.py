"""One request's way along a chain: which earlier requests it meets, and what kind it is.

A request leaves marks on a few of its blocks. They outlive the blocks, so a later request that
passes them shows that a prefix came back, whether or not any tier still held it.
"""

import itertools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from kvkeep.policy.kinds import ADDED, CONTINUED, NEW, SHARED, kind_of, role_of

_GOLDEN = 0x9E3779B97F4A7C15  # spreads even consecutive keys evenly
_WHOLE = 0.75  # of an earlier request's own part, which a continuation repeats at least


class Mark(NamedTuple):
    tick: int
    """The request that last passed, by the policy's clock."""
    kind: int
    uses: int
    weight: float
    """That of the part of its stretch between the mark before and this one."""
    near_end: bool
    """Whether a request that comes this far continues that request."""


class Stretch(NamedTuple):
    """Consecutive blocks with the same past, and so the same prospects."""

    start: int
    stop: int
    kind: int
    uses: int


@dataclass(eq=False)
class Visit:
    """An engine may report a request in several steps, each of which makes its visit longer."""

    block_tokens: int
    block_bytes: int
    namespace: int = 0
    """Keys XOR this are the same on every shard of a model."""
    tick: int = 0
    """When it began."""
    keys: "array[int]" = field(default_factory=partial(array, "q"))
    met: list[tuple[int, Mark]] = field(default_factory=list)
    """Earlier requests' marks, each with the number of blocks up to it."""
    stretches: list[Stretch] = field(default_factory=list)

    def divide(self) -> list[Stretch]:
        """A stretch for each earlier request that was the last on a part, then the unseen tail."""
        seen = self.met[-1][0] if self.met else 0
        unseen = (len(self.keys) - seen) * self.block_tokens
        stretches, start, turns, gap = [], 0, 0, 0
        for tick, group in itertools.groupby(self.met, lambda met: met[1].tick):
            marks = list(group)
            (stop, last), gap = marks[-1], max(self.tick - tick, 0)
            uses = 1 + next(mark.uses for at, mark in marks if 2 * at >= start + stop)
            if stop == seen and last.near_end:
                turns = uses
                stretches.append(Stretch(start, stop, kind_of(CONTINUED, uses, gap, unseen), uses))
            else:
                stretches.append(Stretch(start, stop, kind_of(SHARED, uses, gap, 0), uses))
            start = stop
        if seen < len(self.keys):
            kind = kind_of(ADDED if turns else NEW, turns, gap, unseen)
            stretches.append(Stretch(seen, len(self.keys), kind, turns))
        return stretches

    def lot(self, block: int) -> float:
        """From 0 to 1. Shards draw alike, since a hit needs them all."""
        return (self.keys[block] ^ self.namespace) * _GOLDEN % 2**64 / 2**64

    def weight(self, stretch: Stretch) -> float:
        """How much a stretch teaches. Hits count by the token, but its tokens share one fate."""
        return math.sqrt((stretch.stop - stretch.start) * self.block_tokens)

    def marks(self, stretches: Sequence[Stretch], tick: int) -> dict[int, Mark]:
        """By key, the marks to leave on some of the visit's stretches."""
        own = next((s.start for s in self.stretches if role_of(s.kind) != SHARED), math.inf)
        near_end = (1 - _WHOLE) * own + _WHOLE * len(self.keys)
        marks = {}
        for stretch in stretches:
            start, stop, kind, uses = stretch
            each = self.weight(stretch) / (stop - start)
            for before, at in itertools.pairwise(_milestones(stop - start)):
                mark = Mark(tick, kind, uses, each * (at - before), start + at >= near_end)
                marks[self.keys[start + at - 1]] = mark
        return marks


def _milestones(blocks: int) -> Sequence[int]:
    """Dense towards both ends: prompts part just after a shared head, or just before their end."""
    steps = [0, *(1 << power for power in range((blocks // 2).bit_length()))]
    return sorted({*steps, *(blocks - step for step in steps)})
