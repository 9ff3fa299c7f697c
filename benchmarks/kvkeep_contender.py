"""kvkeep's Python API as a contender, with its tiers in each state that they can be in."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import crew
from benchmarks.bound import KEEPS_THE_NEWEST, Bound
from benchmarks.cases import FULL, HEADLINE, JUST_OPENED, NO_MEMORY, Case
from benchmarks.contest import Round
from benchmarks.workload import Workload, drop_page_cache
from kvkeep import Store


class Running:
    """A store that has been in use, as the peers have."""

    def __init__(
        self, stack: ExitStack, case: Case, work: Workload, folder: Path, disk: bool, state: str
    ) -> None:
        self._case, self._work, self._full = case, work, state == FULL
        memory = 0 if state == NO_MEMORY else case.tier_bytes
        room = case.tier_bytes * (1 if self._full else 4)
        policy = KEEPS_THE_NEWEST if self._full and case != HEADLINE else None
        opened = partial(Store, folder, memory, policy=policy)
        self._store = stack.enter_context(opened(disk=room * disk))
        self._bound = Bound(self._store, work)
        # It shares the memory tier only, so it can empty that and leave the disk.
        self._neighbour = stack.enter_context(opened(disk=0)) if disk else None
        if self._full:
            self._bound.fill(case.tier_bytes // case.processes)

    def round_trip(self) -> dict[str, float]:
        work, bound = self._work, self._bound
        if not self._full:
            crew.once(self._store.clear)
        saved = work.timed_save(bound.save)
        if self._neighbour:
            crew.once(self._leave_on_disk)
        if not self._case.beside_writes:
            return {"save": saved, "load": work.timed_load(bound.load)}
        slowest = work.slowest_loads(bound.begin_save, bound.load)
        self._store.flush()
        return {"p99": slowest}

    def _leave_on_disk(self) -> None:
        self._neighbour.clear()
        crowd = Bound(self._neighbour, self._work)
        if self._full:
            crowd.fill(self._case.tier_bytes)
        if crowd.cache.lookup(self._work.requests[0].tokens):
            raise AssertionError("the prompt is still in memory")
        drop_page_cache(self._store.settings.dir)


def _just_opened(work: Workload, *, disk: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        with Store(folder, disk=None if disk else 0) as store:
            saved = work.timed_save(Bound(store, work).save)
            if not disk:
                return {"save": saved, "load": work.timed_load(Bound(store, work).load)}
        drop_page_cache(Path(folder))
        with Store(folder) as store:
            return {"save": saved, "load": work.timed_load(Bound(store, work).load)}


@contextmanager
def _contender(
    case: Case, tier: str, states: list[str], folder: Path
) -> Iterator[dict[str, Round]]:
    work, disk = Workload.of(case), tier == "disk"
    with ExitStack() as stack:
        yield {
            state: partial(_just_opened, work, disk=disk)
            if state == JUST_OPENED
            else Running(stack, case, work, folder / str(number), disk, state).round_trip
            for number, state in enumerate(states)
        }


if __name__ == "__main__":
    crew.serve(_contender)
