"""The disk tier's index, which must also be kept in line with its files."""

import os
from collections.abc import Sequence
from dataclasses import astuple

from kvkeep.policy.wear import Allowance
from kvkeep.tiers.disk.quota import Quota
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.indexing import tables
from kvkeep.tiers.indexing.admission import allowance_in
from kvkeep.tiers.indexing.index import Index
from kvkeep.tiers.indexing.ranking import Terms
from kvkeep.tiers.indexing.tables import EACH


class Ledger(Index[Quota]):
    def raise_default_budget(self, budget: int) -> None:
        """Changes nothing once a budget was set."""
        with self._database.writing() as db:
            db.run("UPDATE tier SET budget = ?1 WHERE budget < ?1 AND NOT named", budget)

    @property
    def allowance(self) -> Allowance:
        """Under the limit of the process that last wrote."""
        with self._database.reading() as db:
            return allowance_in(db)

    def problem(self) -> str | None:
        """What is wrong with the file, or with its rows."""
        with self._database.reading() as db:
            verdict: str = db.run("SELECT json_quote(integrity_check) FROM pragma_integrity_check")
            return tables.contradiction(db) if verdict == "ok" else verdict

    def shrink(self, slot: Slot) -> None:
        """Returns what compression saved of a reservation to the space and to the allowance."""
        with self._accounting() as (db, space):
            if tables.surviving(db, [slot.id]):
                tables.shrink(db, slot)
                space.refund(slot.saved)
                allowance = allowance_in(db)
                allowance.spend(-slot.saved)
                db.run("UPDATE tier SET wear = ?", list(astuple(allowance)))

    def reclaim_ownerless(self) -> None:
        """Frees what owners had reserved whose files are gone. They may still be writing."""
        with self._database.reading() as db:
            names = db.run("SELECT json_group_array(owner) FROM entries WHERE owner IS NOT NULL")
        if gone := [name for name in set(names) if not os.path.exists(f"{self._owners}/{name}")]:
            self._free(f"entries WHERE owner IN {EACH}", gone)

    def note_read(self, ids: list[int]) -> list[Slot]:
        """Returns those that had not been read since they were written."""
        with self._database.writing() as db:
            first = tables.select(db, f"entries WHERE id IN {EACH} AND unread", ids)
            db.run(f"UPDATE entries SET unread = 0 WHERE id IN {EACH} AND unread", ids)
        return first

    def trim(self) -> bool:
        """Evicts some entries if the budget is exceeded, and says whether it evicted any."""
        with self._accounting() as (db, space):
            victims = []
            both = (tables.coldest(db, 0, page=64, pinned=pinned) for pinned in (False, True))
            coldest = (slot for ranked in both for *_, slot in ranked)
            while space.exceeded and (victim := next(coldest, None)):
                space.give(victim)
                victims.append(victim)
            tables.delete(db, victims)
        return bool(victims)

    @property
    def complete(self) -> bool:
        """Whether entries that are older than this index have all been adopted."""
        with self._database.reading() as db:
            return bool(db.run("SELECT json(complete) FROM tier"))

    def adopt(self, slots: Sequence[Slot], stamp: int) -> None:
        """Records entries that exist already."""
        with self._accounting() as (db, space):
            known = tables.surviving(db, [slot.id for slot in slots])
            new = [slot for slot in slots if slot.id not in known]
            for slot in new:
                space.charge(slot)
            tables.insert(db, new, stamp, Terms().until, None)
            tables.publish(db, new)

    def note_complete(self) -> None:
        with self._database.writing() as db:
            db.run("UPDATE tier SET complete = 1")

    def owe_sweep(self, steps: int) -> None:
        """Notes that the next `steps` parts of the tier may hold entries that have no row."""
        with self._database.writing() as db:
            db.run("UPDATE tier SET sweep_until = swept + ?", steps)

    @property
    def unswept(self) -> range:
        with self._database.reading() as db:
            return range(*db.run("SELECT json_array(swept, sweep_until) FROM tier"))

    def note_swept(self, upto: int) -> None:
        with self._database.writing() as db:
            db.run("UPDATE tier SET swept = max(swept, ?)", upto)
