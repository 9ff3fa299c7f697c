"""Contenders take turns, because a machine's speed drifts more than they differ."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping

from benchmarks.profiles import median
from benchmarks.report import progress, sized

Round = Callable[[], Mapping[str, float]]
"""One turn of a contender, which returns its figure for each measure."""

_WARM_UPS = 2  # first touch of memory and of disk blocks is slow, and a tier must fill up


def medians(
    contenders: Mapping[str, Round], rounds: int, warm_ups: int = _WARM_UPS
) -> dict[str, dict[str, float]]:
    """By measure, then by contender."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    shuffler = random.Random(0)
    for number in sized(range(-warm_ups, rounds), range(1)):
        # In a fixed order, one would always inherit the memory and blocks that another just freed.
        for name in shuffler.sample(list(contenders), len(contenders)):
            figures = contenders[name]()
            shown = ", ".join(f"{measure} {value:.1f}" for measure, value in figures.items())
            progress(f"{'warm-up' if number < 0 else f'round {number + 1}'}, {name}: {shown}")
            if number >= 0:
                for measure, value in figures.items():
                    samples[measure][name].append(value)
    return {
        measure: {name: median(values) for name, values in by_name.items()}
        for measure, by_name in samples.items()
    }
