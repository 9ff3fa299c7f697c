"""Overheads.

What a store costs beside its copies: lookups, opening, and memory beyond its budget.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.bound import Bound
from benchmarks.profiles import median, milliseconds
from benchmarks.report import Cell, sized
from benchmarks.workload import Workload
from kvkeep import Store

_TOKENS = sized(32_768, 512)
_SMALL_TIER = 256 << 20


def run() -> list[Cell]:
    rows = _long_prompt(_TOKENS)
    for memory, disk in (("64MiB", "256MiB"), ("1TiB", "1PiB")):
        times = []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as folder:
                times.append(_opening(folder, memory, disk))
        what = f"Opening a new store, budgets {memory} and {disk}"
        rows.append(Cell.at_most(100, "ms", what, median(times)))
    return rows


def _long_prompt(tokens: int) -> list[Cell]:
    work = Workload(tokens)
    room = 2 * work.bytes
    with tempfile.TemporaryDirectory() as folder:
        before = process_bytes("VmRSS")
        with Store(folder, memory=_SMALL_TIER, disk=room) as store:
            bound = Bound(store, work)
            bound.save()
            bound.load()
        beyond = (process_bytes("VmHWM") - before - _SMALL_TIER) / 2**20
        work.verify()
        what = f"Memory beyond a tier of {_SMALL_TIER >> 20} MiB, with {tokens:,} tokens"
        rows = [Cell.at_most(256, "MiB", what, beyond)]

        opening = median(_opening(folder, None, room) for _ in range(5))
        rows.append(Cell.at_most(100, "ms", "Opening the store that holds that prompt", opening))

        with Store(folder, memory=work.bytes, disk=room) as store:
            bound = Bound(store, work)
            rows.append(_lookup("hit on disk", bound.cache.lookup, work.tokens, tokens))
            rows.append(_lookup("miss", bound.cache.lookup, work.tokens[::-1], 0))
            bound.load()  # promotes the prompt
            rows.append(_lookup("hit in memory", bound.cache.lookup, work.tokens, tokens))
    return rows


def _lookup(case: str, lookup: Callable[[list[int]], int], tokens: list[int], stored: int) -> Cell:
    if (found := lookup(tokens)) != stored:
        raise AssertionError(f"a lookup found {found} tokens, not {stored}")
    time = median(milliseconds(lambda: lookup(tokens)) for _ in range(101))
    return Cell.at_most(5, "ms", f"Lookup of {len(tokens):,} tokens, {case}", time)


def _opening(folder: str, memory: str | None, disk: int | str) -> float:
    opened = []
    time = milliseconds(lambda: opened.append(Store(folder, memory, disk)))
    opened[0].close()
    return time


def process_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10
