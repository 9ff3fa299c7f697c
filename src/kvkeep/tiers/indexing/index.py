"""Which entries a tier holds, and where: one record for all its processes.

An entry is reserved, filled, then published. Until then it belongs to its owner: nobody finds or
evicts it, and it is reclaimed only when that owner is dead.
"""

import itertools
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from kvkeep.arrays import KEY_BYTES, Keys, Mask, as_keys
from kvkeep.tiers.entry import Entry, Hit, Selection, Slot
from kvkeep.tiers.indexing import tables
from kvkeep.tiers.indexing.admission import Admission
from kvkeep.tiers.indexing.ranking import Ranking
from kvkeep.tiers.indexing.space import Space
from kvkeep.tiers.indexing.tables import EACH, MOST_VICTIMS
from kvkeep.tiers.records.database import Database, Session
from kvkeep.tiers.records.locks import Owner, dead_owners
from kvkeep.tiers.records.pins import Pins
from kvkeep.tiers.use import Use, new_stamp

S = TypeVar("S", bound=Space)

_RECLAIM_EVERY = 1.0  # seconds
_ALIVE = "(pinned OR stamp >= ?)"


class Index(Generic[S]):
    """Every method raises OSError if the database is locked for too long, full or damaged."""

    def __init__(
        self,
        database: Database,
        owners: Path,
        space: Callable[[int, Any], S],
        ttl: float | None,
        write_limit: int | None = None,
        after_a_kill: Callable[[], None] = lambda: None,
    ) -> None:
        """`space` takes the budget and the state that it last left, at first None."""
        self._database, self._owners, self._space = database, owners, space
        self._ttl, self._write_limit, self._after_a_kill = ttl, write_limit, after_a_kill
        self._owner, self._ranking = Owner(owners), Ranking()
        self._ids = itertools.count(secrets.randbits(62))
        self._next_reclaim, self._rejoining = 0.0, threading.Lock()

    @property
    def budget(self) -> int:
        with self._database.reading() as db:
            return int(db.run("SELECT json(budget) FROM tier"))

    def set_budget(self, budget: int) -> None:
        with self._database.writing() as db:
            db.run("UPDATE tier SET budget = ?, named = 1", budget)

    def contains(self, keys: Keys) -> Mask:
        with self._database.reading() as db:
            return self._contains(db, keys)

    def leading(self, keys: Keys) -> int:
        """How many of the keys it holds before the first that it lacks, where it stops looking."""
        with self._database.reading() as db:
            if self._lacking(db, keys[:1], most=1):  # spares a miss the spelling of all its keys
                return 0
            return min(self._lacking(db, keys, most=1), default=len(keys))

    def locate(self, keys: Keys) -> list[Hit]:
        with self._database.reading() as db:
            runs = tables.runs_of(db, keys)
            ids = list({id_ for id_, _ in runs})
            alive = f"entries WHERE id IN {EACH} AND {_ALIVE}"
            slots = {slot.id: slot for slot in tables.select(db, alive, ids, self._expired_before)}
        found = ((slots[id_], run) for id_, run in runs if id_ in slots)
        return list(tables.hits_in(keys.tobytes(), found))

    def surviving(self, ids: list[int], *, settled: bool = False) -> set[int]:
        """Those of the slots whose place has not been given to another entry.

        With `settled`, it first waits for any eviction that is under way.
        """
        with (self._database.writing if settled else self._database.reading)() as db:
            return tables.surviving(db, ids)

    def is_continued(self, key: Keys) -> bool:
        """Whether some stored block follows this one."""
        if any(hit.row + 1 < hit.slot.entry.blocks for hit in self.locate(key[None])):
            return True
        with self._database.reading() as db:
            sql = "SELECT json(EXISTS (SELECT 1 FROM entries WHERE parent = ?))"
            return bool(db.run(sql, int(key[0])))

    def usage(self) -> list[tuple[bytes, int, int]]:
        """Each namespace, with its entries and their bytes."""
        with self._database.reading() as db:
            sql = "SELECT json_group_array(json_array(hex(namespace), entries, bytes)) FROM usage"
            return [(bytes.fromhex(name), entries, size) for name, entries, size in db.run(sql)]

    def slots(self, selection: Selection) -> Iterator[list[Slot]]:
        """The published entries of a selection, a page at a time."""
        source = (
            "(SELECT * FROM entries WHERE id > ?1 AND owner IS NULL AND (?2 IS NULL OR "
            "hex(substr(label, 1, 16)) IN (SELECT upper(value) FROM json_each(?2))) "
            "AND (?3 IS NULL OR substr(label, 17, 16) = ?3) AND (?4 IS NULL OR stamp < ?4) "
            f"ORDER BY id LIMIT {MOST_VICTIMS})"
        )
        namespaces, tenant, before = selection
        names = None if namespaces is None else [name.hex() for name in namespaces]
        after = -1
        while True:
            with self._database.reading() as db:
                if not (page := tables.select(db, source, after, names, tenant, before)):
                    return
            yield page
            after = page[-1].id

    def touch(self, use: Use) -> None:
        with self._database.writing() as db:
            self._ranking.renew(db, use)

    def reserve(self, entries: Sequence[Entry], use: Use) -> tuple[list[Slot], Admission]:
        """Slots for the leading `entries`, as far as they are admitted, and what that took."""
        if time.monotonic() >= self._next_reclaim:
            self.reclaim()
        with self._accounting() as (db, space):
            terms = self._ranking.terms(db, use)
            admission = Admission(db, space, use, terms)
            placed = admission.place(entries, self._write_limit)
            slots = [Slot(next(self._ids), place, entry) for place, entry in placed]
            tables.insert(db, slots, use.stamp, terms.until, self._owner.name)
            if use.hold_until:
                ids = [slot.id for slot in slots]
                db.run("INSERT INTO holds SELECT value, ? FROM json_each(?)", use.hold_until, ids)
        return slots, admission

    def let_go(self, ids: list[int]) -> None:
        with self._database.writing() as db:
            db.run(f"DELETE FROM holds WHERE entry IN {EACH}", ids)

    def publish(self, slots: Sequence[Slot]) -> dict[Slot, bool]:
        """Returns the slots whose blocks another has published first, and whether each is held.

        Those stay reserved.
        """
        with self._database.writing() as db:
            if len(tables.surviving(db, [slot.id for slot in slots])) < len(slots):
                raise OSError("it was replaced while entries were being written")
            last = self._contains(db, as_keys(b"".join(s.entry.keys[-KEY_BYTES:] for s in slots)))
            twins = {
                slot: bool(db.run("SELECT json(count(*)) FROM holds WHERE entry = ?", slot.id))
                for slot in itertools.compress(slots, last)
                if self._contains(db, as_keys(slot.entry.keys)).all()
            }
            tables.publish(db, [slot for slot in slots if slot not in twins])
        return twins

    def remove(self, slots: Sequence[Slot]) -> None:
        """Frees published slots, or ones that this process reserved and no longer writes to."""
        self._free(f"entries WHERE id IN {EACH}", [slot.id for slot in slots])

    def forget(self, slot: Slot, blocks: Mask) -> None:
        """Stops offering some blocks of an entry."""
        with self._database.writing() as db:
            ids = as_keys(slot.entry.keys)[blocks, 0].tolist()
            db.run(f"DELETE FROM blocks WHERE id IN {EACH} AND entry = ?", ids, slot.id)

    def reclaim(self) -> None:
        """Frees what killed processes had reserved."""
        self._next_reclaim = time.monotonic() + _RECLAIM_EVERY
        with dead_owners(self._owners) as names:
            if names:
                self._free(f"entries WHERE owner IN {EACH}", names)
                self._after_a_kill()

    def expire(self) -> list[Slot]:
        """Frees some of the entries whose time to live is over."""
        with self._database.writing() as db:  # only stores that need this index pay for it
            db.run("CREATE INDEX IF NOT EXISTS oldest ON entries (stamp) WHERE pinned = 0")
        return self._free(
            "(SELECT * FROM entries INDEXED BY oldest WHERE pinned = 0 AND stamp < ? "
            f"AND owner IS NULL LIMIT {MOST_VICTIMS})",
            self._expired_before,
        )

    def repin(self, pins: Pins) -> None:
        with self._database.writing() as db:  # read under the lock, or one of two pins is lost
            tables.repin(db, list(pins.blocks(db.run("SELECT json(budget) FROM tier"))))

    def rejoin(self) -> bool:
        """Shows this process as alive again if its file was deleted, and says whether it was."""
        with self._rejoining:
            if gone := not (self._owners / self._owner.name).exists():
                self._owner.abandon()
                self._owner = Owner(self._owners)
        return gone

    def close(self) -> None:
        try:
            self._free("entries WHERE owner = ?", self._owner.name)
            self._owner.leave()
        finally:
            self._owner.abandon()
            self._database.disconnect()

    @property
    def _expired_before(self) -> int:
        return max(new_stamp() - int(self._ttl * 1e9), 0) if self._ttl else 0

    def _contains(self, db: Session, keys: Keys) -> Mask:
        present = np.ones(len(keys), bool)
        present[self._lacking(db, keys, most=len(keys))] = False
        return present

    def _lacking(self, db: Session, keys: Keys, most: int) -> list[int]:
        held, values = "value IN (SELECT id FROM blocks)", []
        if self._ttl:
            held = (
                "EXISTS (SELECT 1 FROM blocks CROSS JOIN entries ON entries.id = entry "
                f"WHERE blocks.id = value AND {_ALIVE})"
            )
            values = [self._expired_before]
        lacking = f"SELECT key FROM json_each(?) WHERE NOT {held} LIMIT ?"
        sql = f"SELECT json_group_array(key) FROM ({lacking})"
        positions: list[int] = db.run(sql, keys[:, 0].tolist(), *values, most)
        return positions

    def _free(self, source: str, value: object) -> list[Slot]:
        with self._accounting() as (db, space):
            slots = tables.select(db, source, value)
            for slot in slots:
                space.give(slot)
            tables.delete(db, slots)
        return slots

    @contextmanager
    def _accounting(self) -> Iterator[tuple[Session, S]]:
        with self._database.writing() as db:
            space = self._space(*db.run("SELECT json_array(budget, json(space)) FROM tier"))
            yield db, space
            db.run("UPDATE tier SET space = ?", json.dumps(space.state))
