"""What the policy expects of a chain, for a tier to act on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvkeep.policy.forecast import Forecast
from kvkeep.policy.leases import leases_for


class Claim(NamedTuple):
    """A stretch, as tiers see it."""

    stop: int
    """The token at which it ends."""
    kind: int
    lot: float
    """From 0 to 1, and the same on every visit."""


@dataclass(frozen=True, eq=False)
class Outlook:
    """Without a `tick`, the policy has not been asked."""

    tick: int = 0
    claims: Sequence[Claim] = ()
    forecast: Forecast | None = None
    lru: bool = False

    @property
    def kinds(self) -> list[int]:
        return [claim.kind for claim in self.claims]

    def leases(self, budget: int) -> list[tuple[int, int]]:
        """For a tier of `budget` bytes, each claim's end and lease. None outlasts one before it.

        With no leases the use counts as in LRU: it outlasts every use before it.
        """
        if self.lru or not (
            self.forecast and (offer := leases_for(self.forecast, budget)).worthwhile
        ):
            return []
        leases = [offer.of(claim.kind, claim.lot) for claim in self.claims]
        leases = list(itertools.accumulate(reversed(leases), max))[::-1]
        return [(claim.stop, lease) for claim, lease in zip(self.claims, leases, strict=True)]

    def standing(self, depth: int) -> float:
        """The share of all traffic that is likelier to come back than the block at `depth`."""
        if not (self.forecast and self.claims):
            return 0.0
        # A block is needed by all that follow it.
        onward = [claim for claim in self.claims if claim.stop > depth] or self.claims[-1:]
        return float(min(self.forecast.standing[claim.kind] for claim in onward))
