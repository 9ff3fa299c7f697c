"""Layer groups, and the one rule for how long a hit is.

A layout is plain data: it can be sent to a process that has no tensors.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from kvkeep.arrays import Ints, Mask, leading


@dataclass(frozen=True)
class Kind:
    """What a hit needs of a layer."""

    name: str
    reach: int | None
    """How many tokens back from the hit's end it needs at most; None for all of them."""

    @classmethod
    def full(cls) -> "Kind":
        """Full attention and MLA: every block."""
        return cls("full", None)

    @classmethod
    def window(cls, tokens: int) -> "Kind":
        """Attention over the last `tokens` tokens, the one being computed included."""
        return cls("window", max(_positive("a window", tokens) - 1, 1))

    @classmethod
    def chunked(cls, tokens: int) -> "Kind":
        """Attention within fixed chunks of `tokens` tokens: a hit needs its last chunk."""
        return cls("chunked", _positive("a chunk", tokens))

    @classmethod
    def state(cls) -> "Kind":
        """Recurrent state: a block holds the snapshot at its end, and a hit needs only the last."""
        return cls("state", 1)

    def first_needed(self, lengths: Ints) -> Ints:
        """For hits of these lengths, the first token that each needs."""
        if self.reach is None:
            return np.zeros_like(lengths)
        back = lengths % self.reach if self.name == "chunked" else np.minimum(lengths, self.reach)
        return lengths - back


@dataclass(frozen=True)
class Group:
    """Layers that share a kind and a block table, and are stored together."""

    kind: Kind
    block_tokens: int
    block_bytes: int
    signature: str
    """A digest of the layers' names, shapes, dtypes and byte order."""
    replicated: bool = False
    """Whether every tensor-parallel rank holds the same bytes, as under MLA."""
    dtype: str = ""
    """For people: the signature covers it too."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_tokens", _positive("block_tokens", self.block_tokens))

    def needed(self, tokens: int) -> range:
        """The blocks that a hit of `tokens` tokens needs."""
        stop = tokens // self.block_tokens
        if self.kind.reach is None:
            return range(stop)
        return range(int(self._first_needed(np.array(stop))), stop)

    def serves(self, present: Mask) -> Mask:
        """For n from 0 on, whether the `present` blocks are enough for a hit of n blocks."""
        missing_before = np.concatenate(([0], np.cumsum(~present)))
        first_needed = self._first_needed(np.arange(len(present) + 1))
        enough: Mask = missing_before == missing_before[first_needed]
        return enough

    def _first_needed(self, blocks: Ints) -> Ints:
        return self.kind.first_needed(blocks * self.block_tokens) // self.block_tokens


Layout = Sequence[Group]


def chain_block_tokens(layout: Layout) -> int:
    """The block size to hash prompts in: every group's blocks end where one of these does."""
    return math.gcd(*(group.block_tokens for group in layout))


def hit_step(layout: Layout) -> int:
    """Every hit is a multiple of this many tokens."""
    return math.lcm(*(group.block_tokens for group in layout))


def longest_hit(layout: Layout, present: Sequence[Mask], start: int = 0) -> int:
    """The most tokens that every group can serve from its `present` blocks.

    The engine has the first `start` tokens already, so the result is never less than that.
    """
    step = hit_step(layout)
    if start < 0 or start % step:
        raise ValueError(f"start={start} is not on a block boundary: use a multiple of {step}")
    most, partial = sys.maxsize, []
    for group, mask in zip(layout, present, strict=True):
        owned = min(start // group.block_tokens, len(mask))
        if group.kind.reach is None:  # nearly every model, so it is spared the general rule
            most = min(most, (owned + leading(mask[owned:])) * group.block_tokens)
        else:
            most = min(most, len(mask) * group.block_tokens)
            served = group.serves(mask | (np.arange(len(mask)) < owned))
            partial.append(served[:: step // group.block_tokens])
    steps = most // step
    if partial:
        steps = int(np.flatnonzero(np.logical_and.reduce([s[: steps + 1] for s in partial]))[-1])
    return max(steps * step, start)


def _positive(what: str, tokens: object) -> int:
    if not isinstance(tokens, Integral) or int(tokens) < 1:
        raise ValueError(f"{what} must be a positive number of tokens, not {tokens!r}")
    return int(tokens)
