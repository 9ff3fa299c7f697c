"""Bounded private memory for entries that pass to or from a slow tier without the memory tier."""

import threading
from collections.abc import Callable

from kvkeep.arrays import Bytes
from kvkeep.tiers.indexing.space import Holes
from kvkeep.tiers.memory.region import Region


class Staging:
    def __init__(self, size: int) -> None:
        self.region = Region(size)
        self._holes = Holes(size)
        self._changed = threading.Condition()

    def take(self, size: int, timeout: float) -> tuple[Bytes, Callable[[], None]]:
        """A page-aligned buffer, and the call that returns it. Raises TimeoutError."""
        # A block larger than the staging area gets memory of its own, one at a time.
        share = min(size, len(self.region))
        place = None

        def placed() -> bool:
            nonlocal place
            place = self._holes.take(share)
            return place is not None

        with self._changed:
            self._changed.wait_for(placed, timeout)
        if (start := place) is None:
            raise TimeoutError("a slower tier is not keeping up")

        def give_back() -> None:
            with self._changed:
                self._holes.free(start, share)
                self._changed.notify_all()

        data = self.region.view(start, size) if share == size else Region(size).view(0, size)
        return data, give_back
