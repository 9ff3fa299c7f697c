"""Eviction

Hit rates of the [default policy](eviction.md), from `kvkeep simulate`. Each kind of generated
traffic (`benchmarks/traffic.py`) has 6,000 requests, replayed at five sizes: 150 to 5,000 blocks.

The trace is the one that `BENCH_TRACE` names, in blocks of 512 tokens. Its goals are meant for an
hour of production chat that Moonshot AI and Tsinghua University published with the Mooncake paper
(FAST '25, Apache-2.0): `conversation_trace.jsonl` in github.com/kvcache-ai/Mooncake. The prototype
is a short implementation of LHD (Beckmann et al., NSDI '18), whose figures are quoted, not rerun.
A real store replays the first 2,500 requests with room for 2,000 blocks. It evicts whole entries
where the simulator evicts blocks, and its keys draw other lots where only part of a kind fits.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks import traffic
from benchmarks.profiles import Figure
from benchmarks.report import Cell, progress, sized
from kvkeep import Model, Store
from kvkeep.inspection import Inspection
from kvkeep.simulator.logs import read_log
from kvkeep.simulator.replay import Trace, hit_rates

_GENERATED_SIZES = (150, 400, 1000, 2000, 5000)  # blocks
_SHORT_OF_SPACE = (1000, 2000, 4000)
_PROTOTYPE = {8000: 0.223, 16000: 0.288}
_BLOCK_BYTES = {"memory": 16 << 10, "disk": 128 << 10}  # a file's trailer must not weigh in


def run() -> list[Cell]:
    cells = [_generated(kind) for kind in traffic.KINDS]
    if path := os.environ.get("BENCH_TRACE"):
        trace = read_log(Path(path).read_bytes().splitlines(), lambda _: [])
        cells += _recorded(trace)
    else:
        progress("BENCH_TRACE names no trace, so only generated traffic is replayed")
        trace = traffic.trace("chat", 2500)
    return cells + [_agreement(trace, tier) for tier in _BLOCK_BYTES]


def stored_hit_rate(trace: Trace, blocks: int, tier: str = "memory") -> Figure:
    """Replays the trace through one real tier."""
    longest, size = max(map(len, trace.requests)), _BLOCK_BYTES[tier]
    # Random bytes, or a disk that compresses would hold more than the simulator's cache.
    layers, hits = [torch.randint(256, (longest, size), dtype=torch.uint8)], 0
    budgets = {"memory": 0, "disk": 0, tier: blocks * size}
    with tempfile.TemporaryDirectory() as folder, Store(folder, **budgets) as store:
        cache = store.bind(layers, Model("replay", "none"), trace.block_tokens)
        for keys in filter(None, trace.requests):
            tokens = np.repeat(keys, trace.block_tokens)
            hits += cache.load(tokens, range(len(keys))).result()
            cache.save(tokens, range(len(keys))).result()
        store.flush()
        with Inspection(folder) as inspection:
            (usage,) = (own for own in inspection.snapshot().usage if own.tier == tier)
    held = f"{usage.bytes // size:,} blocks in {usage.entries:,} entries, each evicted whole"
    return Figure(hits / trace.prompt_tokens, f"At the end it holds {held}")


def _generated(kind: str) -> Cell:
    progress(f"replaying {kind}")
    trace = traffic.trace(kind, sized(6000, 300))
    ours, lru = (_rates(trace, policy, _GENERATED_SIZES) for policy in ("default", "lru"))
    ratios = [own / other for own, other in zip(ours, lru, strict=True) if other]
    what, best = f"Hits on {kind}, at the worst size", {"at the best": max(ratios)}
    return Cell(what, "× LRU", min(ratios), goal="≥ 0.98", met=min(ratios) >= 0.98, beside=best)


def _recorded(trace: Trace) -> list[Cell]:
    sizes, cells = [*_SHORT_OF_SPACE, *_PROTOTYPE], []
    rates = (100 * _rates(trace, policy, sizes) for policy in ("default", "lru", "optimum"))
    for blocks, ours, lru, best in zip(sizes, *rates, strict=True):
        if blocks in _PROTOTYPE:
            least = 100 * _PROTOTYPE[blocks]
            goal = f"≥ the prototype's {least:.1f}"
        else:
            least, goal = 1.7 * lru, "≥ 1.7× LRU"
        what = f"Hit rate on the trace, {blocks:,} blocks"
        cells.append(Cell(what, "%", ours, {"LRU": lru}, {"optimum": best}, goal, ours >= least))
    began = time.process_time()
    _rates(trace, "default", [4000])
    return [*cells, Cell.at_most(10, "s", "CPU time of one replay", time.process_time() - began)]


def _agreement(whole: Trace, tier: str) -> Cell:
    progress(f"replaying through the {tier} tier")
    part = whole.requests[: sized(2500, 100)]
    trace = Trace(part, whole.block_tokens, sum(map(len, part)) * whole.block_tokens)
    real, simulated = stored_hit_rate(trace, 2000, tier), _rates(trace, "default", [2000])[0]
    ratio = Figure(real / simulated, f"{real:.2%} against {simulated:.2%}. {real.profile}")
    what = f"Hits of a real {tier} tier"
    return Cell(what, "× simulated", ratio, goal="within 2%", met=abs(ratio - 1) <= 0.02)


def _rates(trace: Trace, policy: str, sizes: Sequence[int]) -> np.ndarray:
    return np.array(hit_rates(trace, policy, [blocks * trace.block_tokens for blocks in sizes]))
