"""One tier on every case, beside its peers and its limit."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peers
from benchmarks.cases import BESIDE_WRITES, FULL, HEADLINE, LONGEST, ROOM, WIDE, Case
from benchmarks.contest import Round, medians
from benchmarks.limits import NEW_FILES, beside_new_files
from benchmarks.report import Cell, progress

POOL_BYTES = max(case.tier_bytes for case in (HEADLINE, LONGEST, BESIDE_WRITES))
_ROUNDS, _HEADLINE_ROUNDS = 3, 5

Rival = Callable[[Case], AbstractContextManager[Mapping[str, Round]]]


@dataclass
class Wide:
    tier: str
    columns: Mapping[str, str]
    """By measure."""
    states: Sequence[str]
    """Of kvkeep's tiers. The headline is measured in all, and the other cases in the first."""
    own: peers.Host
    rivals: Sequence[Rival]
    limits: Callable[[int], Mapping[str, Round]]
    """For a case of so many bytes."""

    def cells(self) -> list[Cell]:
        figures = self._contest(HEADLINE, self.states, _HEADLINE_ROUNDS)
        # A peer that writes to the page cache can be slowed by so many stores beside it.
        apart = self._contest(HEADLINE, self.states[:1], _ROUNDS)
        cells = []
        for measure, column in self.columns.items():
            own, beside = figures[measure], {}
            for peer in own.keys() & {peers.LMCACHE, peers.SGLANG}:
                own[peer] = max(own[peer], apart[measure][peer])
            if lent := own.pop(peers.LMCACHE_LENT_A_COPIER, None):
                beside[peers.LMCACHE_LENT_A_COPIER] = lent
            cells += [self._cell(HEADLINE.name, measure, own, beside=beside)]
            cells[-1].chart = f"{self.tier.capitalize()} {column.lower()}"
            cells += [self._cell(state, measure, own, state) for state in self.states[1:]]
        for case in WIDE:
            found = self._contest(case, self.states[:1], _ROUNDS)
            cells += [self._cell(case.name, measure, found[measure]) for measure in self.columns]
        for measure, column in self.columns.items():
            share = 100 * figures[measure][FULL] / figures[measure][ROOM]
            cells += [Cell(f"{column}: full tiers against tiers with room", "%", share)]
        return [*cells, self._beside_writes()]

    def _beside_writes(self) -> Cell:
        figures = self._contest(BESIDE_WRITES, [ROOM], _ROUNDS)
        size, slowest = BESIDE_WRITES.bytes / BESIDE_WRITES.requests, figures["p99"]
        limit = {"its bytes alone": size / max(figures["load"].values()) / 1e6}
        what = "99th percentile of loads beside writes"
        return Cell.against(what, "ms", slowest.pop(ROOM), slowest, limit, less_is_better=True)

    def _contest(self, case: Case, states: Sequence[str], rounds: int) -> dict[str, dict]:
        progress(f"{self.tier}: {case.name}")
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            turns = dict(self.limits(case.bytes))
            for rival in self.rivals:
                turns |= stack.enter_context(rival(case))
            turns |= stack.enter_context(self.own.rounds(case, self.tier, states, Path(folder)))
            return medians(turns, rounds, warm_ups=1 + (case == HEADLINE))

    def _cell(
        self, what: str, measure: str, figures: Mapping[str, float], state: str = "", **rest: object
    ) -> Cell:
        rivals = {name: figures[name] for name in (peers.LMCACHE, peers.SGLANG) if name in figures}
        limits = {name: v for name, v in figures.items() if name not in (*rivals, *self.states)}
        limits.pop(NEW_FILES, None)
        own = figures[state or self.states[0]]
        rest |= {"column": self.columns[measure], "profile": beside_new_files(own, figures)}
        return Cell.against(what, "GB/s", own, rivals, limits, **rest)
