"""kvkeep beside SGLang's `file` back end, both through SGLang's own cache controller."""

from benchmarks import envs
from benchmarks.report import Cell, progress

_PAGE_SIZES = (1, 16, 64)
_RATES = {"set_gbps": "set", "get_warm_gbps": "warm get", "get_cold_gbps": "cold get"}


def run() -> list[Cell]:
    return [row for page_size in _PAGE_SIZES for row in _rows(page_size)]


def _rows(page_size: int) -> list[Cell]:
    progress(f"running SGLang's controller with pages of {page_size} tokens")
    own = envs.run_script(
        "sglang", "benchmarks.sglang_hicache", "--compare", "--page-size", page_size
    )
    rows = []
    for measure, what in _RATES.items():
        limits = own["others"][measure]
        peer = limits.pop("file")
        name, limit = max(limits.items(), key=lambda item: item[1])
        goal, met = "≥ 2× file, or ≥ 85% of the limit", own[measure] >= min(2 * peer, 0.85 * limit)
        figures = (own[measure], {"file": peer}, {name: limit})
        rows.append(Cell(f"Page {page_size}, {what}", "GB/s", *figures, goal, met))
    rate, peers = own["exists_keys_per_s"], own["others"]["exists_keys_per_s"]
    goal, met = "≥ file", rate >= peers["file"]
    return [*rows, Cell(f"Page {page_size}, exists", "keys/s", rate, peers, {}, goal, met)]
