"""The unit of a load: some blocks of one stored entry, and where they belong."""

from dataclasses import dataclass

from kvkeep.arrays import Bytes
from kvkeep.cache.job import Lane
from kvkeep.tiers.entry import Slot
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
        start, stop = max(self.start, blocks.start), min(self.stop, blocks.stop)
        return Part(self.lane, self.slot, self.row + start - self.start, start, stop)

    def piece(self, data: Bytes) -> Piece:
        rows = self.slot.entry.rows(data)[self.row : self.row + len(self)]
        return Piece(self.lane.table[self.span], rows)
