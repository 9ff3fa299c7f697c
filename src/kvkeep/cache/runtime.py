"""What an open store is in one process: its tiers, and the threads that serve them."""

import time
from collections.abc import Container, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

import numpy as np

from kvkeep import machine
from kvkeep.arrays import Keys, Mask, leading
from kvkeep.cache.background.expiry import Expiry
from kvkeep.cache.background.pacer import Pacer
from kvkeep.cache.background.reporter import Reporter
from kvkeep.cache.background.requests import Requests, Step
from kvkeep.cache.background.sources import DiskSource, RemoteSource, Source
from kvkeep.cache.background.uploads import Uploads
from kvkeep.cache.background.write_behind import WriteBehind
from kvkeep.faults import Faults
from kvkeep.metrics.recorder import Recorder
from kvkeep.settings import Settings
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.entry import Selection, Slot
from kvkeep.tiers.format.seal import seal_for
from kvkeep.tiers.memory import arena
from kvkeep.tiers.memory.staging import Staging
from kvkeep.tiers.memory.tier import MemoryTier
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.history import HistoryFile
from kvkeep.tiers.records.journal import Journal
from kvkeep.tiers.records.pins import Pins
from kvkeep.tiers.remote.tier import RemoteTier
from kvkeep.tiers.use import Use
from kvkeep.transfer.mover import Mover
from kvkeep.units import format_size
from kvkeep.workers import Workers

_MOST_COPIERS = 8  # more would add no memory bandwidth
_LOADS_AT_ONCE = 8
_STAGING_BYTES = 64 << 20
_LEAST_HEADROOM, _MOST_HEADROOM = 128 << 20, 1 << 30
_REBUILD_WAIT = 1.0  # seconds; enough for a small store's lost ledger, while a large one goes on
_STALL = 30.0  # seconds without progress, after which a flush gives up


class Runtime:
    def __init__(self, settings: Settings, *, visiting: bool = False) -> None:
        """A visitor opens only what exists already."""
        self.folder, self.metrics = settings.dir, Recorder()
        self.faults, folder = Faults(self.metrics), Folder(settings.dir)
        self.seal, self.remote = seal_for(settings.key), None
        if settings.remote and not settings.disable:
            self.remote = RemoteTier(settings.remote, self.seal, self.faults, settings.compress)
        memory, disk = settings.memory, settings.disk
        if settings.disable or (visiting and not settings.dir.exists()):
            memory = disk = 0
        elif visiting and not folder.has_been_used():
            disk = 0
        if memory != 0 or disk != 0 or (self.remote and not visiting):
            try:
                settings.dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                raise ValueError(f"dir: {settings.dir} is not a folder: choose another") from None
            except OSError as error:
                self.faults.report("cannot create the store's folder; set KVKEEP_DIR", error)

        dispatcher = Workers("write-behind", 1)
        ttl = settings.ttl
        self.memory = MemoryTier(settings.dir, memory, self.faults, ttl=ttl, visiting=visiting)
        self.disk = DiskTier(
            settings.dir,
            disk,
            self.seal,
            self.faults,
            dispatcher.submit,
            ttl=ttl,
            write_limit=settings.write_limit,
            compress=settings.compress,
        )
        self.write_behind = WriteBehind(self.memory, self.disk, dispatcher, self.faults)
        self.tiers, self.pins = (self.memory, self.disk), Pins(folder)
        self.write_staging = Staging(_STAGING_BYTES)
        self.sources: list[Source] = [DiskSource(self.disk)]
        self.uploads = self.remote and Uploads(self.memory, self.disk, self.remote, self.faults)
        if self.remote:
            self.sources.append(RemoteSource(self.remote))

        local = self.memory.wanted or self.disk.wanted
        on = bool(local or self.remote)
        # Saves run one at a time, so that each sees all that the earlier ones stored.
        self.saver = Workers("save", 1)
        self.loaders = Workers("load", _LOADS_AT_ONCE * len(self.sources) if on else 1)
        self.copiers = Workers("copy", min(machine.cores(), _MOST_COPIERS) if on else 0)
        self._gardener = Workers("prepare", 1)
        self.journal = Journal(folder)
        self._reporter = (
            Reporter(self.journal, self.faults) if on and self.folder.is_dir() else None
        )
        self.pacer = Pacer(self.journal, self.faults, patient=settings.wait)
        history = HistoryFile(folder) if local and not visiting else None
        self.requests = Requests(history, settings.policy == "lru", self.faults)
        self._expiry = Expiry(self.tiers, ttl) if ttl and not visiting else None

        if self.disk.rebuilding:
            wait([self.write_behind.barrier()], _REBUILD_WAIT)
        if self.memory and not visiting:
            self._gardener.submit(arena.remove_dead_arenas)
            self.prepare_memory()

    def __str__(self) -> str:
        budgets = (
            f"{tier.name} {format_size(tier.budget) if tier else 'off'}" for tier in self.tiers
        )
        remote = f", remote {self.remote.link.address}" if self.remote else ""
        return f"{self.folder} ({', '.join(budgets)}{remote})"

    def mend(self) -> None:
        """Tries again what faults have left undone, which were reported when they happened."""
        for tier in self.tiers:
            with suppress(OSError):
                tier.mend()

    def prepare_memory(self, used: Sequence[Slot] = ()) -> None:
        """Keeps the memory tier backed for another save like that of `used`, in the background."""
        end = max((slot.place + slot.entry.size for slot in used), default=0)
        size = sum(slot.entry.size for slot in used)
        headroom = min(max(size, _LEAST_HEADROOM), _MOST_HEADROOM)
        self._gardener.submit(self.memory.prepare, end + headroom)

    def serve(self, mover: Mover) -> None:
        """Registers host memory with the mover's device, where that makes copies faster."""
        if mover.pin and self.write_staging.region.pin_with(mover.pin):
            for source in self.sources:
                source.staging.region.pin_with(mover.pin)
            self.memory.pin_with(mover.pin)
            self.prepare_memory()

    def stored(self, keys: Keys, bypassed: Container[str] = ()) -> Mask:
        """In a local tier."""
        present = self.memory.contains(keys)
        if self.disk.name not in bypassed:
            present[~present] = self.disk.contains(keys[~present])
        return present

    def stored_up_to_a_gap(self, keys: Keys, start: int, bypassed: Container[str]) -> Mask:
        """Like `stored`, but it looks only from `start` to the first block that is missing."""
        stop = start + self.memory.leading(keys[start:])
        if self.disk.name not in bypassed and (on_disk := self.disk.leading(keys[stop:])):
            stop += on_disk
            stop += leading(self.stored(keys[stop:]))  # the tiers may take turns
        return np.arange(len(keys)) < stop

    def is_continued(self, key: Keys) -> bool:
        return self.memory.is_continued(key) or self.disk.is_continued(key)

    def report(self) -> None:
        """Shows other processes what this one has recorded, without waiting for the next round."""
        if self._reporter:
            self._reporter.report()

    def begin(self, step: Step) -> None:
        """Tells the policy of a new request, once it has heard of every save before."""
        if not (step.at or step.request) and (self.requests.any_open or self.saver.waiting):
            self.saver.submit(self.requests.begin, step)

    def use(self, step: Step) -> Use:
        """Tells the policy of a step. Only the saver's thread may call it."""
        use, earlier_parts = self.requests.use(step)
        if earlier_parts is not None:
            self._touch(use._replace(chain=earlier_parts))
        return use

    def touch(self, step: Step) -> None:
        """Marks entries as used, in the background but ahead of any save that follows."""
        self.saver.submit(lambda: self._touch(self.use(step)))

    def flush(self) -> int:
        self.settle()
        self.report()
        return self.write_behind.take_dropped()

    def clear(self, selection: Selection, model: str | None = None) -> dict[str, int]:
        """Returns the bytes freed in each tier. Raises OSError if entries remain.

        Given a `model`, the remote loses its namespaces that this machine never saw too.
        """
        self.settle()
        freed = {}
        # The slowest first, or a load in between could promote an entry again.
        try:
            if self.remote and selection.used_before is None:  # it keeps no times of use
                namespaces = selection.namespaces if model is None else None
                freed[self.remote.name] = self.remote.clear(model, namespaces, selection.tenant)
        finally:
            freed |= {tier.name: tier.clear(selection) for tier in (self.disk, self.memory) if tier}
        if self.disk.wanted:
            self.disk.require_open()
        return freed

    def close(self) -> None:
        self.loaders.stop()
        self.settle()
        self.saver.stop()
        self.copiers.stop()
        # These may be stuck on a disk, but by now they cannot touch an engine's memory.
        ended = [source.close() for source in self.sources]
        if self.uploads and self.remote:
            self.uploads.stop()
            self.remote.close()
        self.write_behind.stop(timeout=1)
        if self._expiry:
            self._expiry.close()
        if self._reporter:  # after all that records
            self._reporter.close()
        self.requests.close()
        self.pacer.close()
        self.journal.close()
        self.disk.close()
        if all(ended):  # a stuck read may yet fill its slot, which must stay ours until we die
            self.memory.close()
        self._gardener.stop()
        self.write_staging.region.close()

    def _touch(self, use: Use) -> None:
        self.memory.touch(use)
        self.write_behind.touch(use)

    def settle(self) -> None:
        """Waits for accepted saves."""
        started = time.monotonic()
        copied: Future[Future[None]] = self.saver.submit(self.write_behind.barrier)
        written = copied.result()  # saves have deadlines of their own
        while wait([written], timeout=1).not_done:
            if time.monotonic() - max(started, self.write_behind.last_progress) > _STALL:
                self.faults.report("saves are dropped", f"{self.folder} does not answer")
                self.write_behind.give_up()
                return
        if self.uploads:
            self.uploads.settle()
