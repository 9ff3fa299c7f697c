"""Shares a tier's bytes out as leases: for how many requests each kind of stretch is kept.

At a price for holding a byte, each kind takes the lease that earns most hits net of that price. The
price is the one at which the leases just fill the tier.
"""

import math
from weakref import WeakKeyDictionary

import numpy as np

from kvkeep.arrays import Ints
from kvkeep.policy.forecast import AGES, WIDTHS, Forecast

_LEASES = np.concatenate(([0], AGES))
_HALVINGS = 14
_CATCH_UP = 5
_LEASED_SHARE = 0.98  # of a tier; the rest absorbs bursts, and lengthens every lease a little
_SUREST = 0.95  # of a return; or else holding what is sure to be back by then would seem free
_SPREADS = 2
_LEAST_GAIN = 1.01
_SURE_SHARE = 1 / 16


class Leases:
    def __init__(self, forecast: Forecast, budget: int) -> None:
        hits = np.pad(forecast.returns, ((0, 0), (1, 0)))
        waiting = 1 - _SUREST * (hits[:, 1:] + hits[:, :-1]) / 2
        held = np.pad((waiting * WIDTHS).cumsum(-1), ((0, 0), (1, 0)))
        kinds = np.arange(len(hits))

        traffic, leased = forecast.traffic, budget * _LEASED_SHARE

        def at(log_price: float) -> tuple[Ints, float]:
            chosen = (hits - 2**log_price * held).argmax(-1)
            return chosen, float(traffic @ held[kinds, chosen])

        cheap, dear = -30.0, 2.0
        for _ in range(_HALVINGS):
            middle = (cheap + dear) / 2
            cheap, dear = (middle, dear) if at(middle)[1] > leased else (cheap, middle)
        (long, over), (short, under) = at(cheap), at(dear)
        self._lucky = 1.0
        if over > max(leased, under):
            # With too many lucky ones, a loop would evict each just before it comes back.
            lucky = max(leased - under, 0) / (over - under)
            spread = math.sqrt(lucky * (1 - lucky) * forecast.stretch_bytes / (over - under))
            self._lucky = max(lucky - _SPREADS * spread, 0)

        # LRU is one lease for all. Where it does nearly as well, a wrong forecast could only harm.
        earned = traffic @ (
            self._lucky * hits[kinds, long] + (1 - self._lucky) * hits[kinds, short]
        )
        by_lru = np.interp(
            budget, (traffic[:, None] * held).sum(0), (traffic[:, None] * hits).sum(0)
        )
        self.worthwhile = bool(earned > by_lru * _LEAST_GAIN)
        self._long: list[int] = _LEASES[long].tolist()
        self._short: list[int] = _LEASES[short].tolist()

    def of(self, kind: int, lot: float) -> int:
        """Where only a part of a kind fits, as of a long loop, its `lot` from 0 to 1 decides."""
        return (self._long if lot < self._lucky else self._short)[kind]


_offers = WeakKeyDictionary[Forecast, dict[int, Leases]]()


def leases_for(forecast: Forecast, budget: int) -> Leases:
    offers = _offers.setdefault(forecast, {})
    if budget not in offers:
        offers[budget] = Leases(forecast, budget)
    return offers[budget]


def sure_bytes(budget: int) -> float:
    """How much of a chain may evict longer leases than its own.

    So what was just saved can be loaded, yet one long prompt cannot empty a tier.
    """
    return budget * _SURE_SHARE


def hurry(clock: int, evicted: int) -> int:
    """How far a tier's clock jumps when it has to evict a lease that runs until `evicted`.

    Leases that were granted to other traffic thus run out soon after it has gone.
    """
    return max(evicted - clock, 0) // _CATCH_UP
