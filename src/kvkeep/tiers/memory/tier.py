"""The memory tier: one arena for all processes of a store.

Readers take no pins, so a killed one leaks nothing. They copy, then ask which slots survived.
"""

import logging
import os
import shutil
from functools import partial
from pathlib import Path

from kvkeep import machine
from kvkeep.arrays import Bytes, PinMemory
from kvkeep.faults import Faults
from kvkeep.tiers.entry import PAGE, Slot
from kvkeep.tiers.indexing.index import Index
from kvkeep.tiers.indexing.space import Holes
from kvkeep.tiers.indexing.tables import schema
from kvkeep.tiers.memory import arena
from kvkeep.tiers.memory.region import CHUNK, Region
from kvkeep.tiers.records.database import Database, create_database
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.pins import Pins
from kvkeep.tiers.tier import Tier
from kvkeep.units import format_size

log = logging.getLogger("kvkeep")

_DEFAULT_SHARE = 0.2  # of the machine's or the container's memory
REMEDY = (
    "enlarge /dev/shm (Docker: --shm-size; Kubernetes: an emptyDir of medium Memory) "
    "or lower KVKEEP_MEMORY"
)


class MemoryTier(Tier):
    name = "memory"

    def __init__(
        self,
        store: Path,
        budget: int | None,
        faults: Faults,
        *,
        ttl: float | None = None,
        visiting: bool = False,
    ) -> None:
        """A visitor joins the tier only if another process has it open."""
        super().__init__(faults, wanted=budget != 0)
        self._store = store
        self._arena: Path | None = None
        self._records: tuple[Path, Database, os.stat_result] | None = None
        self._region: Region | None = None
        self._prepared = 0
        self._pin: PinMemory | None = None
        self._open = partial(self._join, budget, ttl, visiting)
        if self.wanted:
            with faults.tolerated("running without the memory tier"):
                self._open()

    def leave_if_deleted(self) -> bool:
        """Says whether it has lost a file or its store, and if so keeps other processes out.

        Raises OSError while the store has no folder.
        """
        if not self._records:
            return False
        instance, database, home = self._records
        if not arena.is_whole(instance) or database.has_lost_its_log:
            cause = f"a file in {instance} was deleted"
        elif not os.path.samestat(self._store.stat(), home):  # no `clear` would find this arena
            cause = f"{self._store} was replaced"
        else:
            return False
        self._faults.report("the memory tier starts afresh", cause)
        (instance / arena.DATA).unlink(missing_ok=True)
        return True

    def mend(self) -> None:
        if self.wanted and not self:
            self._open()
            if self._pin:
                self.pin_with(self._pin)
        super().mend()

    def data(self, slot: Slot) -> Bytes:
        """The slot's bytes. Raises OSError, and shrinks the tier, if they cannot be backed."""
        if self._region is None:
            raise OSError("the memory tier is closed")
        try:
            return self._region.view(slot.place, slot.entry.size)
        except OSError as error:
            self._faults.report(f"the memory tier shrinks; {REMEDY}", error)
            if self._index and (backed := slot.place // CHUNK * CHUNK) < self.budget:
                self._index.set_budget(backed)
                self.budget = backed
            raise

    def prepare(self, upto: int) -> None:
        """Backs the arena ahead of its use, since first touch is far slower than a copy."""
        while self._region is not None and self._prepared < min(upto, self.budget):
            try:
                self._region.view(self._prepared, 1)
            except OSError:
                return  # reported if the memory is ever needed
            self._prepared += CHUNK

    def pin_with(self, pin: PinMemory) -> None:
        self._pin = pin
        if self._region is not None and self._region.pin_with(pin):
            self._prepared = 0

    def close(self) -> None:
        super().close()
        if self._region is not None:
            self._region.close()
            self._region = None
        if self._arena:
            with self._faults.tolerated("cannot remove the memory tier"):
                arena.remove_if_unused(self._arena)

    def _join(self, asked: int | None, ttl: float | None, visiting: bool) -> None:
        home, self._arena = self._store.stat(), arena.arena_of(self._store)
        with arena.joining(self._arena) as instance:
            data, index = instance / arena.DATA, instance / arena.INDEX
            if first := not index.exists():
                if visiting:
                    return
                size = _affordable(asked)
                data.touch(mode=0o600)
                os.truncate(data, Region.file_size(size))
                create_database(index, schema(size))
            size = data.stat().st_size - Region.file_size(0)
            self._region = Region(size, os.open(data, os.O_RDWR))
            self.budget = size
            database = Database(index)
            self._index = Index(database, instance / "owners", Holes, ttl)
            self._records = instance, database, home
        if first:
            self.repin(Pins(Folder(self._store)))
        if asked and not first and asked // PAGE * PAGE != size:
            log.warning(
                "kvkeep: the memory tier keeps the %s that another process opened it with",
                format_size(size),
            )


def wanted_size(asked: int | None) -> int:
    return asked or int(machine.memory_bytes() * _DEFAULT_SHARE)


def available_size() -> int:
    """NCCL and the engine need shared memory too, and it counts towards a container's limit."""
    shared, limit = shutil.disk_usage(arena.ROOT), machine.memory_bytes()
    return min(shared.free if shared.total else limit, limit) // 2  # no total: mounted unbounded


def _affordable(asked: int | None) -> int:
    wanted = wanted_size(asked)
    available = available_size()
    if wanted > available:
        arena.remove_dead_arenas()
        available = available_size()
    if available < PAGE:
        raise OSError(f"shared memory is full: {REMEDY}")
    if wanted > available:
        log.warning(
            "kvkeep: the memory tier is %s, not %s, so as to leave half of shared memory free: %s",
            format_size(available),
            format_size(wanted),
            REMEDY,
        )
    return min(wanted, available) // PAGE * PAGE
