"""What a benchmark returns."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

SMOKE = "BENCH_SMOKE"
TIMES_THE_PEER, SHARE_OF_THE_LIMIT = 2, 0.85


@dataclass
class Cell:
    """One measure. All its figures are in `unit`, and come from the same run."""

    what: str
    unit: str
    kvkeep: float
    peers: Mapping[str, float] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)
    """What the hardware allows, or the floor that no cache can beat."""
    goal: str = ""
    """In words, unless it is the usual one of `against`."""
    met: bool | None = None
    """None where there is no goal."""
    profile: str = ""
    """Where the time went, shown for a miss. A `kvkeep` that is a `Figure` brings its own."""
    beside: Mapping[str, float] = field(default_factory=dict)
    """Figures that are of interest, but play no part in the verdict."""
    column: str = ""
    """Cells that have one make a grid, with a row for each `what`."""
    chart: str = ""
    """Its label in the README's chart, if it is a headline."""
    less_is_better: bool = False

    def __post_init__(self) -> None:
        self.profile = self.profile or str(getattr(self.kvkeep, "profile", None) or "")
        self.met = None if self.met is None else bool(self.met)

    @classmethod
    def against(
        cls,
        what: str,
        unit: str,
        kvkeep: float,
        peers: Mapping[str, float],
        limits: Mapping[str, float],
        **rest: Any,
    ) -> "Cell":
        """With the usual goal: twice as good as the best peer, or 85% as good as the limit."""
        cell = cls(what, unit, kvkeep, peers, limits, **rest)
        goals = ((cell.best_peer, TIMES_THE_PEER), (cell.limit, SHARE_OF_THE_LIMIT))
        cell.met = any(cell.lead_over(other) >= times for other, times in goals if other)
        return cell

    @classmethod
    def at_most(cls, bound: float, unit: str, what: str, kvkeep: float, **rest: Any) -> "Cell":
        goal, met = f"≤ {bound}", kvkeep <= bound
        return cls(what, unit, kvkeep, goal=goal, met=met, less_is_better=True, **rest)

    @property
    def name(self) -> str:
        return f"{self.what}: {self.column}" if self.column else self.what

    @property
    def best_peer(self) -> float | None:
        return self._best(self.peers)

    @property
    def limit(self) -> float | None:
        return self._best(self.limits)

    def lead_over(self, other: float) -> float:
        """How many times as good as `other` kvkeep is."""
        return other / self.kvkeep if self.less_is_better else self.kvkeep / other

    def _best(self, figures: Mapping[str, float]) -> float | None:
        return (min if self.less_is_better else max)(figures.values(), default=None)


def sized(full: T, smoke: T) -> T:
    """The second under `--smoke`, which only shows that a benchmark runs."""
    return smoke if os.environ.get(SMOKE) else full


def progress(text: str) -> None:
    """Says what is being measured, apart from the results."""
    print(text, file=sys.stderr, flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
