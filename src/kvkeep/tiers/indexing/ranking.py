"""An index evicts by the end of the lease, then by last use, and then the deepest first.

A use never gives an entry a longer lease than the one before it, and never shortens the lease that
another request gave. No entry then ranks below those after it, so chains go from the tail.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kvkeep.policy.leases import hurry, sure_bytes
from kvkeep.tiers.records.database import Session
from kvkeep.tiers.use import Use

_REMEMBERED_USES = 1024


@dataclass
class Terms:
    """What one use is granted in one tier."""

    lead: int = 0
    """How far the tier's clock was ahead of the policy's when the use began."""
    sure_bytes: float = 0
    """How much more it may store at the cost of longer leases than its own."""
    clock: int = 0
    leases: Sequence[tuple[int, int]] = ()

    def until(self, depth: int) -> int:
        """When the lease ends for an entry at this depth."""
        onward = (lease for stop, lease in self.leases if depth < stop)
        return self.clock + next(onward, self.leases[-1][1] if self.leases else 0)

    def until_sql(self) -> str:
        """The same, for the column `depth`."""
        *heads, (_, last) = self.leases or [(0, 0)]
        stops = {lease: stop for stop, lease in heads}
        cases = "".join(f"WHEN depth < {stop:d} THEN {lease:d} " for lease, stop in stops.items())
        return f"{self.clock:d} + " + (f"CASE {cases}ELSE {last:d} END" if cases else f"{last:d}")


class Ranking:
    """Its methods run inside a transaction that writes."""

    def __init__(self) -> None:
        self._uses: OrderedDict[int, Terms] = OrderedDict()

    def terms(self, db: Session, use: Use) -> Terms:
        budget, tick, ahead = db.run("SELECT json_array(budget, tick, ahead) FROM tier")
        if use.outlook.tick > tick:
            db.run("UPDATE tier SET tick = ?", use.outlook.tick)
        leases = use.outlook.leases(budget)
        # One clock for the whole use, or its own evictions would lift its tail above its head.
        if (terms := self._uses.get(use.stamp)) is None:
            if use.outlook.tick and not leases:
                ahead = _outlast_all(db, use.outlook.tick, ahead)
            terms = self._uses[use.stamp] = Terms(ahead, sure_bytes(budget), tick + ahead)
            if len(self._uses) > _REMEMBERED_USES:
                self._uses.popitem(last=False)
        if use.outlook.tick:
            terms.clock = use.outlook.tick + terms.lead
        terms.leases = leases
        return terms

    def renew(self, db: Session, use: Use) -> None:
        by_others = "CASE WHEN stamp IN (?1, ?2) THEN earlier ELSE until END"
        db.run(
            f"UPDATE entries SET stamp = max(stamp, ?1), earlier = {by_others}, "
            f"until = max({by_others}, {self.terms(db, use).until_sql()}) "
            "WHERE id IN (SELECT entry FROM json_each(?3) CROSS JOIN blocks ON blocks.id = value)",
            use.stamp,
            use.revises,
            use.chain[:, 0].tolist(),
        )


def catch_up(db: Session, evicted: int) -> None:
    """`evicted` is when the lease of a use's last victim would have ended."""
    if jump := hurry(db.run("SELECT json(tick + ahead) FROM tier"), evicted):
        db.run("UPDATE tier SET ahead = ahead + ?", jump)


def _outlast_all(db: Session, tick: int, ahead: int) -> int:
    """Puts the tier's clock at the end of the last lease, and returns its lead."""
    last = "SELECT max(until) FROM entries WHERE owner IS NULL AND pinned = 0"
    if (lead := (db.run(f"SELECT json_quote(({last}))") or 0) - tick) > ahead:
        db.run("UPDATE tier SET ahead = ?", lead)
    return max(lead, ahead)
