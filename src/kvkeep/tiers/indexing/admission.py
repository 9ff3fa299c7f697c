"""Makes room in a tier for one use's entries, as far as they deserve it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import cached_property

from kvkeep.arrays import FAMILY_BYTES, first_half
from kvkeep.policy.wear import Allowance
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.indexing import tables
from kvkeep.tiers.indexing.ranking import Terms, catch_up
from kvkeep.tiers.indexing.space import Space
from kvkeep.tiers.records.database import Session
from kvkeep.tiers.use import Use, new_stamp


def allowance_in(db: Session) -> Allowance:
    allowance = Allowance(*db.run("SELECT wear FROM tier"))
    allowance.advance(time.time())
    return allowance


class Admission:
    """Lives for one transaction."""

    def __init__(self, db: Session, space: Space, use: Use, terms: Terms) -> None:
        self._db, self._space, self._use, self._terms = db, space, use, terms
        self.evicted: list[Slot] = []
        self.over_limit: Entry | None = None
        """The entry from which on the daily write limit kept the chain out."""
        self._last_lease = self._passed_over = 0

    def place(self, entries: Sequence[Entry], write_limit: int | None) -> list[tuple[int, Entry]]:
        """Places for the leading `entries`. A tier that does not wear has no `write_limit`."""
        db, use, placed = self._db, self._use, []
        allowance = Allowance() if write_limit is None else allowance_in(db)
        allowance.limit = write_limit or 0
        db.run("DELETE FROM holds WHERE until < ?", new_stamp())
        pinned = tables.pinned_among(db, entries)
        self._coldest = self._evictable(page=len(entries) + 4)
        waiting = [(entry, number in pinned) for number, entry in enumerate(entries)][::-1]
        while waiting:
            entry, is_pinned = waiting.pop()
            if not self._space.could_hold(entry.size):
                break
            limited = allowance.limit and not is_pinned
            if limited and not allowance.admits(entry.size, use.outlook.standing(entry.depth)):
                self.over_limit = entry
                break
            if (taken := self._take(entry, forced=is_pinned)) is None:
                break
            place, head, rest = taken
            waiting += [(entry, is_pinned) for entry in rest]
            allowance.spend(head.size)
            self._terms.sure_bytes -= head.size
            placed.append((place, head))
        if write_limit is not None:
            db.run("UPDATE tier SET wear = ?", list(astuple(allowance)))
        if self._last_lease > self._terms.clock:
            catch_up(db, self._last_lease)
        tables.delete(db, self.evicted)
        return placed

    def _evictable(self, page: int) -> Iterator[tuple[int, Slot]]:
        """With the ends of their leases. Chains on their way to the disk are passed over."""
        db, use, writing = self._db, self._use, set()
        held = set() if use.insists else set(db.run("SELECT json_group_array(entry) FROM holds"))
        for until, stamp, slot in tables.coldest(db, use.stamp, page):
            if slot.id in held:
                writing.add(stamp)
                self._passed_over += slot.size
            elif stamp not in writing:
                yield until, slot

    def _take(self, entry: Entry, *, forced: bool) -> tuple[int, Entry, list[Entry]] | None:
        """A place, what of the entry goes there, and any rest."""
        terms = self._terms
        rest: list[Entry] = []
        while (place := self._space.take(entry.size)) is None:
            tokens = self._use.block_tokens and self._use.block_tokens[entry.namespace]
            if tokens and (fit := self._space.scrap(entry.size) // entry.block_bytes):
                entry, rest = entry.cut(0, fit, tokens), [entry.cut(fit, entry.blocks, tokens)]
                continue
            until, victim = next(self._coldest, (0, None))
            # A burst of saves that are worth little shares the room that one may always take.
            sure = forced or not terms.leases or terms.sure_bytes > self._passed_over
            if victim is None or not (sure or until <= terms.until(entry.depth)):
                return None
            if not self._builds_on(victim.entry, entry):
                self._space.give(victim)
                self.evicted.append(victim)
                self._last_lease = until
        return place, entry, rest

    def _builds_on(self, other: Entry, entry: Entry) -> bool:
        """Whether `entry` is useless without `other`, which any shard or replica may have saved."""
        if other.depth > entry.depth or not other.namespace.startswith(
            entry.namespace[:FAMILY_BYTES]
        ):
            return False
        key, theirs, ours = map(first_half, (other.keys, other.namespace, entry.namespace))
        return key ^ theirs ^ ours in self._chain

    @cached_property
    def _chain(self) -> set[int]:
        return set(self._use.chain[:, 0].tolist())
