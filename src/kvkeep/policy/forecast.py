"""When each kind of stretch comes back, as learned from the requests so far.

Time is counted in requests, so that an idle night or a restart ages nothing.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvkeep.arrays import Ints
from kvkeep.policy.kinds import KINDS

Floats = NDArray[np.float64]

ROUND = 32
"""Requests between two lessons."""
AGES = np.unique(np.round(2 ** np.arange(0, 15.1, 1 / 3)).astype(np.int64))
"""The upper ends of the age bins."""
WIDTHS = np.diff(AGES, prepend=0)

_SHAPE = (len(KINDS), len(AGES))
_FADE = 0.5 ** (ROUND / np.maximum(16384, 4 * AGES))  # old ages take longer to observe
# Surprise beyond the usual says that the traffic has changed, and the past then fades faster.
_USUAL, _SHOCK, _UPHEAVAL = 20.0, 100.0, 50.0
_TRAFFIC_FADE = 0.5 ** (ROUND / 512)


def _family(traits: str, octaves: int) -> Ints:
    """Numbers the cells of a table: alike where these traits and so many octaves of age are."""
    grades = [[getattr(kind, trait) for trait in traits.split()] for kind in KINDS]
    rows = np.unique(grades, axis=0, return_inverse=True)[1].reshape(-1, 1)
    ages = np.log2(AGES) // octaves if octaves else np.arange(len(AGES))
    cells: Ints = (rows * len(AGES) + ages.astype(int)).ravel()
    return cells


_ANY_AGE = 16
# Each family refines the forecast of those before, and takes so many returns to depart from it.
_FAMILIES = (
    (_family("role", 2), 0.25),
    (_family("role", 0), 8),
    (_family("role gap", 3), 8),
    (_family("role uses", _ANY_AGE), 4),
    (_family("role size", _ANY_AGE), 4),
    (_family("role size", 2), 32),
    (_family("role uses", 1), 32),
    (_family("role uses gap size", 0), 64),
)
_ROUGH = _family("role", 2)


class Event(NamedTuple):
    """A stretch was left behind, at age 0, or some of it came back at a later age."""

    kind: int
    age: int
    weight: float
    size: int = 0


def _ageing() -> tuple[Floats, Floats]:
    """Over a round: where the stretches of each bin get to, and which bins they pass through."""
    leaving = np.diag(1 / WIDTHS)
    step = np.eye(len(AGES)) - leaving + np.eye(len(AGES), k=1) / WIDTHS[:, None]
    powers = [np.linalg.matrix_power(step, n) for n in range(ROUND + 1)]
    return np.stack(powers[1:]), np.cumsum(powers[:-1], axis=0) @ leaving


_MOVED, _PASSED = _ageing()
_product = partial(np.einsum, "ka,a...->k...")  # `@` would wake BLAS's threads beside an engine


def _surprise(returned: Floats, expected: Floats) -> tuple[float, float]:
    """The Poisson deviance of a round's returns: in all, and where they beat the forecast."""
    seen, due = (
        np.bincount(_ROUGH, np.maximum(table, 0).ravel()) + 0.5 for table in (returned, expected)
    )
    deviance = 2 * (seen * np.log(seen / due) - seen + due)
    return float(deviance.sum()), float(deviance[seen > due].sum())


class Forecast:
    """Never changes."""

    def __init__(self, state: bytes | None = None) -> None:
        """Raises ValueError for a state that is damaged."""
        size = 3 * math.prod(_SHAPE) + _SHAPE[0] + 4
        self._state = np.zeros(size) if state is None else np.frombuffer(state, "<f8")
        if len(self._state) != size or not (abs(self._state) < 1e30).all():
            raise ValueError("the forecast is damaged")
        tables, self._bytes, self._totals = np.split(self._state[:-1], [3 * math.prod(_SHAPE), -3])
        self._ticks, self._stretches, weight = np.maximum(self._totals, 1)
        self._unit = weight / self._stretches  # evidence is counted in stretches of usual weight
        self.era = int(self._state[-1])
        """Counts the rounds in which so much came back unforeseen that all leases became void."""
        self._ageing, self._watched, self._returned = tables.reshape(3, *_SHAPE)

    @property
    def state(self) -> bytes:
        return self._state.tobytes()

    def after(self, events: Sequence[Event]) -> "Forecast":
        """The forecast one round later."""
        kinds, ages, weights, sizes = np.array(events, float).reshape(-1, 4).T
        kinds, bins = kinds.astype(int) % _SHAPE[0], np.digitize(ages, AGES, right=True)
        left = np.bincount(kinds, weights * (ages == 0), _SHAPE[0])
        returned = np.zeros(_SHAPE)
        back = (ages > 0) & (bins < len(AGES))
        np.add.at(returned, (kinds[back], bins[back]), weights[back])
        # The round's stretches are taken to have come evenly.
        ageing = _product(self._ageing, _MOVED[-1]) + np.outer(left, _MOVED[:, 0].mean(0))
        passed = _product(self._ageing, _PASSED[-1]) + np.outer(left, _PASSED[:, 0].mean(0))
        expected = passed * np.diff(self.returns, prepend=0)
        surprise, unforeseen = _surprise(returned / self._unit, expected / self._unit)
        shock = math.exp(-max(surprise - _USUAL, 0) / _SHOCK)
        fade, traffic_fade = _FADE * shock, _TRAFFIC_FADE * shock
        parts = (
            ageing,
            self._watched * fade + passed,
            self._returned * fade + returned,
            self._bytes * traffic_fade + np.bincount(kinds, sizes, _SHAPE[0]),
            self._totals * traffic_fade + (ROUND, np.sign(weights[ages == 0]).sum(), left.sum()),
            np.float64(self.era + (unforeseen > _UPHEAVAL)),
        )
        return Forecast(b"".join(part.tobytes() for part in parts))

    @cached_property
    def traffic(self) -> Floats:
        """By kind, the bytes left behind a request."""
        traffic: Floats = np.maximum(self._bytes, 0) / self._ticks
        return traffic

    @property
    def stretch_bytes(self) -> float:
        return float(self.traffic.sum() * self._ticks / self._stretches)

    @cached_property
    def returns(self) -> Floats:
        """By kind and age, the share that has come back by then."""
        returned = np.maximum(self._returned / self._unit, 0)
        watched = np.maximum(self._watched / self._unit, returned)
        # Nothing is expected at ages that few stretches have reached.
        rate = np.tile((watched.sum(0) > ROUND) * 0.5 / len(AGES), len(KINDS))
        for cells, doubt in _FAMILIES:
            expected = np.bincount(cells, watched.ravel() * rate)
            rate *= ((np.bincount(cells, returned.ravel()) + doubt) / (expected + doubt))[cells]
        returns: Floats = np.minimum(rate.reshape(_SHAPE).cumsum(-1), 1)
        return returns

    @cached_property
    def standing(self) -> Floats:
        """By kind, the share of all traffic that is likelier to come back."""
        chance = self.returns[:, -1]
        likelier = _product(chance[:, None] < chance, self.traffic)
        standing: Floats = likelier / max(self.traffic.sum(), 1)
        return standing
