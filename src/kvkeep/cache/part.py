"""The unit of a load: some blocks of one stored entry, and where they belong."""

from dataclasses import dataclass

from kvkeep.arrays import Bytes, Mask, stretches
from kvkeep.cache.job import Lane
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.tier import Tier
from kvkeep.transfer.mover import Piece


@dataclass(eq=False)
class Part:
    """The slot's blocks from `row` on are the lane's blocks `start` to `stop`."""

    lane: Lane
    slot: Slot
    row: int
    start: int
    stop: int

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def within(self, blocks: range) -> "Part":
        if blocks.start <= self.start and self.stop <= blocks.stop:
            return self
        start, stop = max(self.start, blocks.start), min(self.stop, blocks.stop)
        return Part(self.lane, self.slot, self.row + start - self.start, start, stop)

    def rows(self, data: Bytes) -> Bytes:
        return self.slot.entry.rows(data)[self.row : self.row + len(self)]

    def piece(self, data: Bytes) -> Piece:
        return Piece(self.lane.table[self.span], self.rows(data))

    def entry(self) -> Entry:
        """An entry of these blocks alone."""
        return self.slot.entry.cut(self.row, self.row + len(self), self.lane.group.block_tokens)


def parts_in(tier: Tier, lane: Lane, sought: Mask) -> list[Part]:
    return [
        Part(lane, slot, row, stretch[at], stretch[at] + length)
        for stretch in stretches(sought)
        for slot, row, at, length in tier.locate(lane.keys[stretch.start : stretch.stop])
        if slot.entry.block_bytes == lane.group.block_bytes
    ]
