"""Saves and loads in a full memory tier."""

import tempfile

from benchmarks import peers
from benchmarks.bound import Bound
from benchmarks.contest import medians
from benchmarks.limits import Memcpy
from benchmarks.report import Cell
from benchmarks.workload import Workload
from kvkeep import Store

_ROUNDS = 9


def run() -> list[Cell]:
    work = Workload()
    memcpy = Memcpy(work.bytes)
    limits = {"memcpy": memcpy.whole, "memcpy of 64 KiB pieces": memcpy.in_pieces}
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(folder, memory=work.tier_bytes, disk=0) as store,
        peers.lmcache("memory", work.length) as rivals,
    ):
        results = medians({"kvkeep": Bound(store, work).round_trip} | rivals | limits, _ROUNDS)
    rows = []
    for measure, figures in results.items():
        limit = max(figures[name] for name in limits)
        rows.append(
            Cell(
                f"Memory {measure}",
                "GB/s",
                figures["kvkeep"],
                peers={name: figures[name] for name in rivals},
                limits={name: figures[name] for name in limits},
                goal=f"≥ 2× {peers.LMCACHE}, or ≥ 85% of memcpy",
                met=figures["kvkeep"] >= min(2 * figures[peers.LMCACHE], 0.85 * limit),
            )
        )
    return rows
