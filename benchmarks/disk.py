"""Saves until `flush` returns, and loads by a new store from a disk that nothing has cached."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.bound import Bound
from benchmarks.contest import medians
from benchmarks.limits import Device
from benchmarks.report import Row
from benchmarks.workload import Workload, drop_page_cache
from kvkeep import Store

_ROUNDS = 5
_MEASURES = {"save": "Disk save", "load": "Disk load, cold"}


def run() -> list[Row]:
    work = Workload()
    own = {"kvkeep": partial(_round_trip, work), "no memory tier": partial(_round_trip, work, 0)}
    with tempfile.TemporaryDirectory() as folder, peers.lmcache("disk", work.length) as rivals:
        device = Device(work.bytes, Path(folder) / "device")
        limits = {f"device, {n} in flight": partial(device.round_trip, n) for n in (4, 16)}
        results = medians(own | rivals | limits, _ROUNDS)
    sglang = {f"SGLang page {n}": peers.sglang_file(n, work.length, _ROUNDS) for n in (16, 64)}

    rows = []
    for measure, what in _MEASURES.items():
        figures = results[measure]
        others = {name: figures[name] for name in rivals}
        others |= {name: sglang[name][measure] for name in sglang}
        # With a lent copier, LMCache shows what is within reach, but is nothing a user can run.
        best = max(value for name, value in others.items() if name != peers.LMCACHE_LENT_A_COPIER)
        limit = max(figures[name] for name in limits)
        goal = "≥ 2× the better peer, or ≥ 85% of the device"
        met = figures["kvkeep"] >= min(2 * best, 0.85 * limit)
        rows.append(Row(what, "GB/s", figures["kvkeep"], others, {"device": limit}, goal, met))
        rows.append(Row(f"{what}, with memory=0", "GB/s", figures["no memory tier"]))
    return rows


def _round_trip(work: Workload, memory: int | None = None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        with Store(folder, memory) as store:
            saved = work.timed_save(Bound(store, work).save)
        drop_page_cache(Path(folder))
        with Store(folder, memory) as store:
            return {"save": saved, "load": work.timed_load(Bound(store, work).load)}
