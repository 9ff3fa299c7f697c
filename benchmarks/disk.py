"""Saves until `flush` returns, and loads of what is in neither memory nor the page cache."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.bound import Bound
from benchmarks.contest import medians
from benchmarks.limits import Device
from benchmarks.report import Cell
from benchmarks.workload import Workload, drop_page_cache
from kvkeep import Store

_ROUNDS = 5
_MEASURES = {"save": "Disk save", "load": "Disk load, cold"}


def run() -> list[Cell]:
    work = Workload()
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder, "store"), memory=work.tier_bytes) as running,
        Store(Path(folder, "store"), memory=work.tier_bytes, disk=0) as neighbour,
        peers.lmcache("disk", work.length) as rivals,
    ):
        own = {
            "new store": partial(_in_new_stores, work),
            "new store, memory=0": partial(_in_new_stores, work, 0),
            "running store": partial(_in_running_store, work, running, neighbour),
        }
        device = Device(work.bytes, Path(folder, "device"))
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
        for case in own:
            met = figures[case] >= min(2 * best, 0.85 * limit)
            rows.append(
                Cell(f"{what}, {case}", "GB/s", figures[case], others, {"device": limit}, goal, met)
            )
    return rows


def _in_new_stores(work: Workload, memory: int | None = None) -> dict[str, float]:
    """As after a restart: this pays for the first touch of the memory tier, which no peer does."""
    with tempfile.TemporaryDirectory() as folder:
        with Store(folder, memory) as store:
            saved = work.timed_save(Bound(store, work).save)
        drop_page_cache(Path(folder))
        with Store(folder, memory) as store:
            return {"save": saved, "load": work.timed_load(Bound(store, work).load)}


def _in_running_store(work: Workload, store: Store, neighbour: Store) -> dict[str, float]:
    """As the peers run. The `neighbour` shares only the memory tier, and crowds the prompt out."""
    bound, crowd = Bound(store, work), Bound(neighbour, work).cache
    store.clear()
    saved = work.timed_save(bound.save)
    for salt in ("one", "two"):
        crowd.save(work.tokens, work.source, salt).result()
    if crowd.lookup(work.tokens):
        raise AssertionError("the prompt is still in memory")
    drop_page_cache(store.settings.dir)
    return {"save": saved, "load": work.timed_load(bound.load)}
