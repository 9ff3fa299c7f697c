"""What the tiers have in common. Here a fault turns into a miss."""

import collections
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from kvkeep.arrays import Keys, Mask
from kvkeep.faults import Faults
from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import Counter
from kvkeep.tiers.entry import Entry, Hit, Selection, Slot
from kvkeep.tiers.indexing.index import Index
from kvkeep.tiers.records.pins import Pins
from kvkeep.tiers.use import Use
from kvkeep.units import format_size


class Tier:
    """See `Index` for the life of an entry. A tier without an index is off, and holds nothing."""

    name = "tier"

    def __init__(self, faults: Faults, *, wanted: bool) -> None:
        """A `wanted` tier that a fault kept from opening may yet open, in `mend`."""
        self.budget, self.wanted = 0, wanted
        self._faults, self._metrics = faults, faults.metrics
        self._index: Index[Any] | None = None
        self._unreleased: list[Slot] = []
        self._held_twins: dict[int, Slot] = {}

    def __bool__(self) -> bool:
        return self._index is not None

    def mend(self) -> None:
        """Called every second, in the background. Raises OSError."""
        self.release([])

    def contains(self, keys: Keys) -> Mask:
        if self._index and len(keys):
            with self._tolerating():
                return self._index.contains(keys)
        return np.zeros(len(keys), bool)

    def leading(self, keys: Keys) -> int:
        if self._index and len(keys):
            with self._tolerating():
                return self._index.leading(keys)
        return 0

    def locate(self, keys: Keys) -> list[Hit]:
        if self._index and len(keys):
            with self._tolerating():
                return self._index.locate(keys)
        return []

    def surviving(self, ids: list[int], *, settled: bool = False) -> set[int]:
        if self._index and ids:
            with self._tolerating():
                return self._index.surviving(ids, settled=settled)
        return set()

    def touch(self, use: Use) -> None:
        if self._index and len(use.chain):
            with self._tolerating():
                self._index.touch(use)

    def reserve(self, entries: Sequence[Entry], use: Use) -> list[Slot] | None:
        """Slots for as many of the leading entries as fit; None after a fault."""
        if not (self._index and entries):
            return []
        if entries[0].size > self.budget:
            sizes = f"{format_size(entries[0].size)} against {format_size(self.budget)}"
            self._faults.report(f"an entry is larger than the {self.name} tier; enlarge it", sizes)
        self.release([])
        with self._tolerating():
            slots, admission = self._index.reserve(entries, use)
            evicted = collections.Counter(slot.entry.namespace for slot in admission.evicted)
            for namespace, count in evicted.items():
                self._metrics.count(Counter.EVICTIONS, count, namespace, self.name)
            self._metrics.lose((slot.entry.key() for slot in admission.evicted), Reason.EVICTED)
            if admission.over_limit:
                self._metrics.lose([admission.over_limit.key()], Reason.WRITE_LIMIT)
            return slots
        return None

    def let_go(self, ids: list[int]) -> None:
        if self._index and ids:
            with self._tolerating():
                self._index.let_go(ids)
        if twins := [slot for id_ in ids if (slot := self._held_twins.pop(id_, None))]:
            self.release(twins)

    def publish(self, slots: Sequence[Slot]) -> bool:
        """An entry that another was quicker with is freed: now or, if it is held, when let go."""
        if not (self._index and slots):
            return True
        with self._tolerating():
            twins = self._index.publish(slots)
            self._held_twins |= {slot.id: slot for slot, held in twins.items() if held}
            if unheld := [slot for slot, held in twins.items() if not held]:
                self.release(unheld)
            for slot in slots:
                self._count(Counter.WRITTEN_BYTES, slot)
            return True
        self._unreleased += slots
        return False

    def release(self, slots: Sequence[Slot]) -> None:
        """Frees slots, now or as soon as the index can be written again."""
        self._unreleased += slots
        if self._index and (pending := list(self._unreleased)):
            with self._tolerating():
                self._index.remove(pending)
                for slot in pending:
                    with suppress(ValueError):  # another thread got there first
                        self._unreleased.remove(slot)

    def forget(self, slot: Slot, blocks: Mask) -> None:
        if self._index:
            with self._tolerating():
                self._index.forget(slot, blocks)

    def expire(self) -> bool:
        """Frees some entries whose time to live is over, and says whether it found any."""
        if index := self._index:
            with self._tolerating():
                expired = index.expire()
                self._metrics.lose((slot.entry.key() for slot in expired), Reason.EXPIRED)
                return bool(expired)
        return False

    def is_continued(self, key: Keys) -> bool:
        if self._index:
            with self._tolerating():
                return self._index.is_continued(key)
        return False

    # The next four serve people rather than requests, so they raise OSError.

    def repin(self, pins: Pins) -> None:
        if self._index:
            self._index.repin(pins)

    def usage(self) -> list[tuple[bytes, int, int]]:
        return self._index.usage() if self._index else []

    def slots(self) -> Iterator[Slot]:
        for page in self._index.slots(Selection()) if self._index else ():
            yield from page

    def clear(self, selection: Selection) -> int:
        """Returns the bytes freed."""
        freed = 0
        if self._index:
            for page in self._index.slots(selection):
                self._index.remove(page)
                freed += sum(slot.size for slot in page)
        return freed

    def close(self) -> None:
        if self._index:
            with self._tolerating():
                self._index.close()
            self._index = None

    def _count(self, counter: Counter, slot: Slot) -> None:
        self._metrics.count(counter, slot.size, slot.entry.namespace, self.name)

    def _tolerating(self) -> AbstractContextManager[None]:
        return self._faults.tolerated(f"the {self.name} tier's index cannot be used")
