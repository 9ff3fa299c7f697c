"""Which signposts to read for a chain, and what they have told so far."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from kvkeep.arrays import KEY_BYTES, Keys, Mask, leading, stretches
from kvkeep.tiers.entry import Hit, Slot
from kvkeep.tiers.remote.names import Shelf
from kvkeep.tiers.remote.signposts import anchors

# Where each name costs a request: by round, how many blocks of a gap to ask for, anchors aside.
_FORWARD = (1, 1, 1, 64, 64, 64)
_BACKWARD = (1, 32, 128)


class Search:
    """For one layer group. `reach` is how many blocks before its end a hit needs, if not all."""

    def __init__(
        self, shelf: Shelf, keys: Keys, block_bytes: int, sought: Mask, reach: int | None
    ) -> None:
        self.shelf, self.keys, self.block_bytes = shelf, keys, block_bytes
        self.sought, self.reach = sought, reach
        self.found = np.zeros(len(keys), bool)
        self.hits: list[Hit] = []
        """No two overlap."""
        self.signposts: list[str] = []
        self.asked = np.zeros(len(keys), bool)
        self._raw, self._anchors = keys.tobytes(), anchors(keys)

    @property
    def served(self) -> float:
        """The share of the chain before the first block that is still lacking."""
        return leading(self.found | ~self.sought) / max(len(self.keys), 1)

    def learn(self, slot: Slot) -> None:
        entry, row = slot.entry, 0
        if entry.block_bytes != self.block_bytes or entry.namespace != self.shelf.namespace:
            return
        if (at := self._places.get(entry.keys[:KEY_BYTES])) is None:  # it may begin before the keys
            at, (row, misaligned) = 0, divmod(entry.keys.find(self._raw[:KEY_BYTES]), KEY_BYTES)
            if misaligned or not self._raw:
                return
        length = min(entry.blocks - row, len(self.keys) - at)
        while not self._raw.startswith(
            entry.keys[row * KEY_BYTES : (row + length) * KEY_BYTES], at * KEY_BYTES
        ):
            length -= 1
        known = self.found[at : at + length]
        for new in stretches(~known) if known.any() else [range(length)]:
            self.hits.append(Hit(slot, row + new.start, at + new.start, len(new)))
        known[:] = True

    def forget(self, ids: set[int]) -> None:
        for hit in self.hits:
            self.found[hit.at : hit.at + hit.length] = hit.slot.id not in ids
        self.hits = [hit for hit in self.hits if hit.slot.id not in ids]

    def everything(self) -> Mask:
        """Every block that could have a signpost of use."""
        wanted = self.sought & ~self.found
        for gap in stretches(wanted):
            # The entry with a sought block is listed no earlier than at the anchor before it.
            earlier = np.flatnonzero(self._anchors[: gap.start + 1])
            wanted[earlier[-1] if len(earlier) else 0 : gap.start] = True
        return wanted

    def forward(self, width: int, *, far: bool, to_the_end: bool = True) -> Mask:
        """The edges of all gaps, or of those before one that stays. `far` adds their anchors."""
        probes, posts = np.zeros(len(self.keys), bool), np.flatnonzero(self._anchors)
        for gap in stretches(self.everything() & ~self.found):
            first, last = np.searchsorted(posts, [gap.start, gap.stop])
            sought = np.flatnonzero(self.sought[gap.start : gap.stop])[:1] + gap.start
            around = [*posts[max(first - 1, 0) : first + 1], *posts[last : last + 1]]
            edges = [gap.start, *sought, gap[-1], *around]
            if not self.asked[edges].all():
                probes[edges] = True
                probes[posts[first:last]] |= far
                probes[gap.start : min(gap.start + width, gap.stop)] = True
            elif len(sought) and not to_the_end:
                break
        return probes

    def backward(self, end: int, width: int) -> Mask:
        """Windows and snapshots are stored where a save ended, which is most likely near `end`."""
        probes, needed = np.zeros(len(self.keys), bool), slice(max(end - (self.reach or 0), 0), end)
        if (self.sought & ~self.found)[needed].any():
            probes[max(end - width, 0) : end] = True
            probes[needed] |= self._anchors[needed]
            if width > 1:
                probes[:end] |= self.forward(1, far=True)[:end]
        return probes & (self._anchors | ~self.found)

    @cached_property
    def _places(self) -> dict[bytes, int]:
        starts = range(0, len(self._raw), KEY_BYTES)
        return {self._raw[start : start + KEY_BYTES]: at for at, start in enumerate(starts)}


def rounds(
    searches: Sequence[Search], *, batched: bool, thorough: bool
) -> Iterator[dict[Search, Mask]]:
    """The blocks whose signposts to read in each round trip, given what the last one found.

    A lookup needs only what makes a hit. An upload is `thorough`, lest it send anything twice.
    """
    if batched:
        yield {search: search.everything() for search in searches}
        return
    if thorough:
        for width in _FORWARD:
            yield {search: search.forward(width, far=True) for search in searches}
        return
    whole = [search for search in searches if search.reach is None]
    at_first = {search: search.served for search in whole}
    for width in _FORWARD:  # a miss ends after a request or two
        yield {s: s.forward(width, far=s.served > at_first[s], to_the_end=False) for s in whole}
    served = min((search.served for search in whole), default=1.0)
    ends = {s: int(served * len(s.keys) + 1e-6) for s in searches if s.reach is not None}
    for width in _BACKWARD:
        yield {search: search.backward(end, width) for search, end in ends.items()}
