"""Which entries a tier holds, where, and which go first: one record for all its processes.

An entry is reserved, filled, then published. Until then it belongs to its owner: nobody finds or
evicts it, and it is reclaimed only when that owner is dead.

Whoever uses a chain gives all its entries one stamp, and among equal stamps the deepest goes
first. No entry is then older than those after it, so chains are evicted from the tail.
"""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kvkeep.arrays import Keys, Mask, as_keys
from kvkeep.tiers import tables
from kvkeep.tiers.database import Database, Session
from kvkeep.tiers.entry import Entry, Hit, Selection, Slot, Use
from kvkeep.tiers.locks import Owner, dead_owners
from kvkeep.tiers.space import Space
from kvkeep.tiers.tables import EACH, MOST_VICTIMS

_RECLAIM_EVERY = 1.0  # seconds


def new_stamp() -> int:
    return time.time_ns()


class Index:
    """Every method raises OSError if the database is locked for too long, full or damaged."""

    def __init__(
        self, database: Database, owners: Path, space: Callable[[int, Any], Space]
    ) -> None:
        """`space` takes the budget and the state that it last left, at first None."""
        self._database, self._owners, self._space = database, owners, space
        self._owner = Owner(owners)
        self._ids = itertools.count(secrets.randbits(62))
        self._next_reclaim = 0.0

    @property
    def budget(self) -> int:
        with self._database.reading() as db:
            return int(db.run("SELECT json(budget) FROM tier"))

    def set_budget(self, budget: int) -> None:
        with self._database.writing() as db:
            db.run("UPDATE tier SET budget = ?, named = 1", budget)

    def raise_default_budget(self, budget: int) -> None:
        """Changes nothing once a budget was set."""
        with self._database.writing() as db:
            db.run("UPDATE tier SET budget = ?1 WHERE budget < ?1 AND NOT named", budget)

    def contains(self, keys: Keys) -> Mask:
        with self._database.reading() as db:
            absent = db.run(
                "SELECT json_group_array(key) FROM json_each(?) "
                "WHERE value NOT IN (SELECT id FROM blocks)",
                keys[:, 0].tolist(),
            )
        present = np.ones(len(keys), bool)
        present[absent] = False
        return present

    def locate(self, keys: Keys) -> list[Hit]:
        with self._database.reading() as db:
            found = db.run(
                "SELECT json_group_array(json_array(key, entry)) "
                "FROM json_each(?) CROSS JOIN blocks ON blocks.id = value",
                keys[:, 0].tolist(),
            )
            ids = list({entry for _, entry in found})
            slots = {
                slot.id: slot for slot in tables.select(db, f"entries WHERE id IN {EACH}", ids)
            }
        return tables.join_hits(
            keys.tobytes(), [(at, slots[id_]) for at, id_ in found if id_ in slots]
        )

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

    def problem(self) -> str | None:
        """What SQLite finds wrong with the file."""
        with self._database.reading() as db:
            verdict: str = db.run("SELECT json_quote(integrity_check) FROM pragma_integrity_check")
        return None if verdict == "ok" else verdict

    def touch(self, keys: Keys, stamp: int) -> None:
        with self._database.writing() as db:
            db.run(
                "UPDATE entries SET stamp = ?1 WHERE stamp < ?1 AND id IN "
                "(SELECT entry FROM json_each(?2) CROSS JOIN blocks ON blocks.id = value)",
                stamp,
                keys[:, 0].tolist(),
            )

    def reserve(self, entries: Sequence[Entry], use: Use) -> tuple[list[Slot], list[Slot]]:
        """Slots for the leading `entries`, as far as room can be made, and the slots evicted."""
        if time.monotonic() >= self._next_reclaim:
            self.reclaim()
        slots: list[Slot] = []
        with self._accounting() as (db, space):
            db.run("DELETE FROM holds WHERE until < ?", new_stamp())
            held = (
                set() if use.insists else set(db.run("SELECT json_group_array(entry) FROM holds"))
            )
            # Going on past a held entry would take the head of its chain.
            coldest = itertools.takewhile(
                lambda slot: slot.id not in held,
                tables.coldest(db, use.stamp, page=len(entries) + 4),
            )
            victims: list[Slot] = []
            for entry in itertools.takewhile(lambda e: space.could_hold(e.size), entries):
                while (place := space.take(entry.size)) is None:
                    if (victim := next(coldest, None)) is None:
                        break
                    if not use.builds_on(victim.entry, entry):
                        space.give(victim)
                        victims.append(victim)
                if place is None:
                    break
                slots.append(Slot(next(self._ids), place, entry))
            tables.delete(db, victims)
            tables.insert(db, slots, use.stamp, self._owner.name)
            if use.hold_until:
                ids = [slot.id for slot in slots]
                db.run("INSERT INTO holds SELECT value, ? FROM json_each(?)", use.hold_until, ids)
        return slots, victims

    def let_go(self, ids: list[int]) -> None:
        with self._database.writing() as db:
            db.run(f"DELETE FROM holds WHERE entry IN {EACH}", ids)

    def publish(self, slots: Sequence[Slot]) -> None:
        with self._database.writing() as db:
            tables.publish(db, slots)

    def remove(self, slots: Sequence[Slot]) -> None:
        """Frees published slots, or ones that this process reserved and no longer writes to."""
        self._free(f"entries WHERE id IN {EACH}", [slot.id for slot in slots])

    def forget(self, slot: Slot, blocks: Mask) -> None:
        """Stops offering some blocks of an entry."""
        with self._database.writing() as db:
            ids = as_keys(slot.entry.keys)[blocks, 0].tolist()
            db.run(f"DELETE FROM blocks WHERE id IN {EACH} AND entry = ?", ids, slot.id)

    def reclaim(self) -> bool:
        """Frees what killed processes had reserved, and says whether there were any."""
        self._next_reclaim = time.monotonic() + _RECLAIM_EVERY
        with dead_owners(self._owners) as names:
            if names:
                self._free(f"entries WHERE owner IN {EACH}", names)
        return bool(names)

    def trim(self, exceeded: Callable[[Any], bool]) -> bool:
        """Evicts some entries if the space is `exceeded`, and says whether it evicted any."""
        with self._accounting() as (db, space):
            victims = []
            coldest = tables.coldest(db, new_stamp(), page=64)
            while exceeded(space) and (victim := next(coldest, None)):
                space.give(victim)
                victims.append(victim)
            tables.delete(db, victims)
        return bool(victims)

    @property
    def complete(self) -> bool:
        """Whether entries that are older than this index have all been adopted."""
        with self._database.reading() as db:
            return bool(db.run("SELECT json(complete) FROM tier"))

    def adopt(self, slots: Sequence[Slot], stamp: int, charge: Callable[[Any, Slot], None]) -> None:
        """Records entries that exist already. An empty list says that there are no more."""
        with self._accounting() as (db, space):
            known = tables.surviving(db, [slot.id for slot in slots])
            new = [slot for slot in slots if slot.id not in known]
            for slot in new:
                charge(space, slot)
            tables.insert(db, new, stamp, None)
            tables.publish(db, new)
            db.run("UPDATE tier SET complete = complete OR ?", not slots)

    def rejoin(self) -> None:
        """Shows this process as alive again, after the tier's folder was deleted."""
        if not (self._owners / self._owner.name).exists():
            self._owner.abandon()
            self._owner = Owner(self._owners)

    def close(self) -> None:
        try:
            self._free("entries WHERE owner = ?", self._owner.name)
            self._owner.leave()
        finally:
            self._owner.abandon()
            self._database.disconnect()

    def _free(self, source: str, value: object) -> None:
        with self._accounting() as (db, space):
            slots = tables.select(db, source, value)
            for slot in slots:
                space.give(slot)
            tables.delete(db, slots)

    @contextmanager
    def _accounting(self) -> Iterator[tuple[Session, Space]]:
        with self._database.writing() as db:
            space = self._space(*db.run("SELECT json_array(budget, json(space)) FROM tier"))
            yield db, space
            db.run("UPDATE tier SET space = ?", json.dumps(space.state))
