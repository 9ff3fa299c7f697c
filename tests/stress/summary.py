"""What a run has shown."""

import os
from typing import NamedTuple

import numpy as np

from tests.stress.board import CALLS, FAILURES, TIERS

_WARM_UP = (
    120  # seconds, or a quarter of the run, in which bounded caches and the allocator's arenas fill
)
_SLACK = {"memory": 32 << 20, "objects": 30_000, "descriptors": 48, "threads": 4}
_SHOWN = 10


class Sample(NamedTuple):
    """Taken in a calm, of each process that lives for the whole run."""

    seconds: float
    memory: list[int]
    objects: list[int]
    descriptors: list[int]
    threads: list[int]


def growth(samples):
    """Compares the lower quartiles of the first and the last third after the warm-up."""
    warm = [s for s in samples if s.seconds > max(_WARM_UP, samples[-1].seconds / 4)]
    for name, slack in _SLACK.items() if (third := len(warm) // 3) else ():
        values = [getattr(sample, name) for sample in warm]
        first, last = np.percentile([values[:third], values[-third:]], 25, axis=1)
        if (last - first > slack).any():
            yield f"{name} grew from {first} to {last}"


def figures(run):
    board = run.board
    return {
        **dict(sorted(run.faults.done.items())),
        **{name: board.total(name) for name in ("forks", "reopens")},
        "CPU seconds": round(sum(os.times()[:4])),
        "verified loads": board.total("loads"),
        "verified bytes": board.total("bytes"),
        "verified entry loads": sum(map(board.total, TIERS)),
        **{f"  from {tier}": board.total(tier) for tier in TIERS},
        **{name: board.total(name) for name in FAILURES},
    }


def progress(run):
    shown = {name: figures(run).get(name, 0) for name in ("kills", "verified entry loads")}
    counts = ", ".join(f"{value:,} {name}" for name, value in shown.items())
    return f"{run.samples[-1].seconds:5.0f} s: {counts}"


def summary(run):
    for name, value in figures(run).items():
        yield f"{name:30}{value:>16,}"
    waits = (f"{call} {run.board.waits[call].max():.1f}" for call in CALLS)
    yield f"\nlongest wait, s: {', '.join(waits)}"
    yield "\nThe process with one store / the one that reopens it:"
    yield "".join(f"{n:>20}" for n in ("seconds", "private MiB", *Sample._fields[2:]))
    for index in np.unique(np.linspace(0, len(run.samples) - 1, _SHOWN).astype(int)):
        seconds, memory, *others = run.samples[index]
        pairs = [" / ".join(map(str, pair)) for pair in ([m >> 20 for m in memory], *others)]
        yield "".join(f"{cell:>20}" for cell in (f"{seconds:.0f}", *pairs))
    if run.samples[-1].seconds < 2 * _WARM_UP:
        yield f"Growth is judged only after the first {_WARM_UP} s."
    yield "\nFAILED" if run.failed else "\nPassed"
