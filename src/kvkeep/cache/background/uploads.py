"""Uploads saved chains behind the request's back, and behind the disk's.

The queue holds only keys. Bytes are taken from a local tier when their turn comes, so a slow
remote holds nothing back, and what was evicted by then is not uploaded.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

import numpy as np

from kvkeep.arrays import Bytes, Mask
from kvkeep.cache.background.upload import Parcel, Upload
from kvkeep.cache.job import Lane
from kvkeep.cache.part import Part, parts_in
from kvkeep.faults import Faults
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.format.scratch import scratch
from kvkeep.tiers.memory.tier import MemoryTier
from kvkeep.tiers.remote.tier import RemoteTier
from kvkeep.workers import Workers

_LONGEST_QUEUE = 256  # saves
_CHAINS_AT_ONCE = 8
_ENTRIES_AT_ONCE = 16


class Uploads:
    def __init__(
        self, memory: MemoryTier, disk: DiskTier, remote: RemoteTier, faults: Faults
    ) -> None:
        self._memory, self._disk, self._remote, self._faults = memory, disk, remote, faults
        self._chains = Workers("upload", _CHAINS_AT_ONCE)
        self._senders = Workers("send", _ENTRIES_AT_ONCE)
        self._sweeper = Workers("sweep", 1)
        self._lock = threading.Lock()
        self._open: dict[Future[None], set[bytes]] = {}
        self._sweep: Future[None] | None = None

    def submit(self, offered: dict[Lane, Mask], drop: Callable[[], None]) -> None:
        """Never waits. Calls `drop` if some of the offered blocks do not reach the remote."""
        if not self._remote.link.up:
            drop()
            return
        new = self._remote.unseen(np.concatenate([ln.keys[mask] for ln, mask in offered.items()]))
        with self._lock:
            self._open = {upload: keys for upload, keys in self._open.items() if not upload.done()}
            if len(self._open) < _LONGEST_QUEUE:
                # A growing chain is saved again and again, and each block must go only once.
                earlier = [
                    upload for upload, keys in self._open.items() if not new.isdisjoint(keys)
                ]
                new.difference_update(*(self._open[upload] for upload in earlier))
                self._open[self._chains.submit(self._run, offered, earlier, drop)] = new
                return
        self._faults.report("uploads are dropped", "the remote is not keeping up")
        drop()

    def send(
        self, offered: dict[Lane, Mask], parcels: Callable[[Upload], Iterator[Parcel]]
    ) -> Upload:
        """Uploads on this thread, for as long as the remote keeps to its deadlines."""
        upload = Upload(self._remote, self._senders, self._faults.metrics, offered)
        with suppress(OSError):
            upload.survey()
            upload.send(parcels(upload))
        with self._lock:
            if self._remote.over_budget(upload.written) and not self._sweeper.waiting:
                self._sweep = self._sweeper.submit(self._remote.sweep)
        return upload

    def settle(self) -> None:
        """Waits for the uploads so far, each of which has deadlines, and briefly for a sweep."""
        with self._lock:
            uploads = list(self._open)
        for upload in uploads:
            upload.result()
        wait([self._sweep] if self._sweep else [], self._remote.link.timeout)

    def stop(self) -> None:
        for workers in (self._chains, self._senders, self._sweeper):
            workers.stop(timeout=0)

    def _run(
        self, offered: dict[Lane, Mask], earlier: list[Future[None]], drop: Callable[[], None]
    ) -> None:
        wait(earlier)
        if any(lacking.any() for lacking in self.send(offered, self._parcels).lacking.values()):
            drop()

    def _parcels(self, upload: Upload) -> Iterator[Parcel]:
        """Cut to the blocks that the remote lacks, wherever it began its own entries."""
        for lane, lacking in upload.lacking.items():
            for part in parts_in(self._memory, lane, lacking):
                lacking[part.span] = False
                intact = partial(self._memory.surviving, [part.slot.id])
                yield Parcel(lane, part.entry(), partial(self._from_memory, part), intact)
            for part in parts_in(self._disk, lane, lacking):
                yield Parcel(lane, part.entry(), partial(self._from_disk, part))

    def _from_memory(self, part: Part) -> Bytes:
        return part.rows(self._memory.data(part.slot))

    def _from_disk(self, part: Part) -> Bytes | None:
        data = scratch("upload", part.slot.entry.size)
        proof = self._disk.read(part.slot, data)
        sound = proof is not None and self._disk.verify(part.slot, data, proof).all()
        return part.rows(data) if sound else None
