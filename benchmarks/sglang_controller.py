"""SGLang.

The same KV through SGLang's own host pool and cache controller, beside its `file` back end. A set
includes kvkeep's flush to the device. Warm gets come from kvkeep's memory tier, and from the page
cache for `file`. Pages are of 64 tokens unless a row says otherwise. For lookups, the goal is the
peer's speed.

Sets miss as the disk tier's saves do. At 64 tokens, which is one page, a call's fixed cost is all
that is measured: a transaction of SQLite for a lookup, where `file` needs one `stat`.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import peers
from benchmarks.cases import HEADLINE, SHAPES, SHORTEST, Case
from benchmarks.contest import Round, medians
from benchmarks.limits import NEW_FILES, Device, Memcpy, beside_new_files
from benchmarks.peers import KVKEEP, SGLANG
from benchmarks.report import Cell, progress

_ROUNDS = 3
_CASES = (
    *(Case(f"Pages of {size}", block_tokens=size) for size in (1, 16, 64)),
    *(replace(case, block_tokens=64) for case in (*SHAPES[:2], SHORTEST)),
)
_COLUMNS = {"save": "Set", "warm load": "Warm get", "load": "Cold get"}


def run() -> list[Cell]:
    with tempfile.TemporaryDirectory() as folder, peers.sglang() as sglang:
        device, memcpy = Device(HEADLINE.bytes, Path(folder, "device")), Memcpy(HEADLINE.bytes)

        def limits(size: int) -> dict[str, Round]:
            return {
                **device.rounds_with_new_files(size),
                "memcpy": lambda: {"warm load": memcpy.whole(size)["load"]},
            }

        return [cell for case in _CASES for cell in _cells(sglang, case, limits(case.bytes))]


def _cells(sglang: peers.Host, case: Case, limits: dict[str, Round]) -> list[Cell]:
    progress(f"SGLang: {case.name}")
    with sglang.rounds(case, [KVKEEP, SGLANG]) as backends:
        results = medians(backends | limits, _ROUNDS, warm_ups=1)
    cells = []
    for measure, column in _COLUMNS.items():
        figures = results[measure]
        own, peer = figures.pop(KVKEEP), {SGLANG: figures.pop(SGLANG)}
        rest = {"column": column, "profile": beside_new_files(own, figures)}
        figures.pop(NEW_FILES, None)
        if (case, measure) == (_CASES[2], "save"):  # the headline's bytes, at the peer's best
            rest["chart"] = "Disk save, through SGLang"
        cells.append(Cell.against(case.name, "GB/s", own, peer, figures, **rest))
    own, peer = (results["exists"][name] for name in (KVKEEP, SGLANG))
    unit = "1,000 keys/s"
    return [*cells, Cell(case.name, unit, own, {SGLANG: peer}, met=own >= peer, column="Exists")]
