"""How a tier accounts for its bytes."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Protocol

from kvkeep.tiers.entry import Slot

_MOST_IDLE = 0.005  # of the memory, in holes too small for what is saved


class Space(Protocol):
    """Lives for one transaction of an index, which stores `state` with the entries."""

    def take(self, size: int) -> int | None:
        """A place for an entry of `size` bytes, or None if something must go first."""

    def give(self, slot: Slot) -> None: ...

    def could_hold(self, size: int) -> bool:
        """Whether such an entry fits if nothing else is there."""

    def scrap(self, size: int) -> int:
        """What to cut `size` bytes down to, if evicting instead would waste too much; or 0."""

    @property
    def state(self) -> object: ...


class Holes:
    """The free ranges of a block of memory, in address order and never adjacent."""

    def __init__(self, limit: int, holes: Iterable[Sequence[int]] | None = None) -> None:
        self._limit = limit
        self.state = [[0, limit]] if holes is None else [list(hole) for hole in holes]

    def take(self, size: int) -> int | None:
        # The best fit leaves the top free, so memory that is never needed is never touched.
        fits = [(room, index) for index, room in enumerate(self._sizes()) if room >= size]
        if not fits:
            return None
        _, index = min(fits)
        start, stop = self.state[index]
        if start + size == stop:
            del self.state[index]
        else:
            self.state[index][0] += size
        return start

    def give(self, slot: Slot) -> None:
        self.free(slot.place, slot.entry.size)

    def scrap(self, size: int) -> int:
        sizes = self._sizes()
        return max(sizes) if sum(sizes) >= max(size, self._limit * _MOST_IDLE) else 0

    def could_hold(self, size: int) -> bool:
        return size <= self._limit

    def free(self, start: int, size: int) -> None:
        stop = start + size
        index = bisect.bisect(self.state, [start, stop])
        if index < len(self.state) and self.state[index][0] == stop:
            stop = self.state.pop(index)[1]
        if index and self.state[index - 1][1] == start:
            self.state[index - 1][1] = stop
        else:
            self.state.insert(index, [start, stop])

    def _sizes(self) -> list[int]:
        return [min(stop, self._limit) - start for start, stop in self.state if start < self._limit]
