"""One upload: the blocks of a chain that the remote lacks, from wherever they are."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from kvkeep.arrays import Bytes, Mask
from kvkeep.cache.job import Lane
from kvkeep.metrics.recorder import Recorder
from kvkeep.metrics.series import Counter
from kvkeep.tiers.entry import ENTRY_BYTES, Entry, Slot
from kvkeep.tiers.format.scratch import scratch
from kvkeep.tiers.remote.tier import RemoteTier
from kvkeep.workers import Workers


@dataclass(eq=False)
class Parcel:
    """An entry to be made on the remote."""

    lane: Lane
    entry: Entry
    rows: Callable[[], Bytes | None]
    """Runs on the thread that sends them. None if they are no longer to be had."""
    intact: Callable[[], object] = lambda: True
    """Asked afterwards, since nothing pins the rows while they are sent."""
    done: Callable[[], None] = lambda: None


class Upload:
    """Its methods raise OSError, which the remote's link has reported by then."""

    def __init__(
        self, remote: RemoteTier, senders: Workers, metrics: Recorder, offered: dict[Lane, Mask]
    ) -> None:
        self._remote, self._senders, self._metrics = remote, senders, metrics
        self._searches = {lane: lane.search(mask) for lane, mask in offered.items()}
        self.written: list[Slot] = []

    @property
    def stored(self) -> dict[Lane, Mask]:
        return {lane: search.found for lane, search in self._searches.items()}

    @property
    def lacking(self) -> dict[Lane, Mask]:
        return {lane: search.sought & ~search.found for lane, search in self._searches.items()}

    def survey(self) -> None:
        """Learns what is there already, perhaps from another machine, and keeps it there."""
        if not self._remote.find(list(self._searches.values()), thorough=True):
            raise ConnectionError("the remote is down")
        for search in self._searches.values():
            self._remote.keep(search)

    def send(self, parcels: Iterable[Parcel]) -> None:
        began, link = time.monotonic(), self._remote.link
        sent: dict[Future[Slot | None], Parcel] = {}
        for parcel in parcels:
            future = self._senders.submit(self._send, parcel)
            future.add_done_callback(lambda _, done=parcel.done: done())  # type: ignore[misc]
            sent[future] = parcel
        link.wait(list(sent), link.allowance(self._senders.count * ENTRY_BYTES), self._senders)
        for lane, search in self._searches.items():
            own = (future.result() for future, parcel in sent.items() if parcel.lane is lane)
            if slots := list(filter(None, own)):
                self._remote.publish(search, slots)
                self._record(lane, slots, time.monotonic() - began)

    def _send(self, parcel: Parcel) -> Slot | None:
        try:
            if not self._remote.link.up or (rows := parcel.rows()) is None:
                return None
            slot = self._remote.write(parcel.lane.shelf, parcel.entry, _padded(parcel.entry, rows))
        except OSError:
            return None
        return slot if parcel.intact() else None  # if not, no signpost ever leads to it

    def _record(self, lane: Lane, slots: Sequence[Slot], seconds: float) -> None:
        size = sum(slot.size for slot in slots)
        self._metrics.count(Counter.WRITTEN_BYTES, size, lane.namespace, self._remote.name)
        if not self.written:
            self._metrics.time(seconds, lane.namespace, "save", self._remote.name)
        self.written += slots


def _padded(entry: Entry, rows: Bytes) -> Bytes:
    data = rows.reshape(-1)
    if len(data) == entry.size:
        return data
    zeros = np.zeros(entry.size - len(data), np.uint8)
    return np.concatenate((data, zeros), out=scratch("padded", entry.size))
