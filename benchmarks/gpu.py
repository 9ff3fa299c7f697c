"""Saves and loads between a GPU and a full memory tier, beside a plain pinned copy."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.bound import Bound
from benchmarks.contest import medians
from benchmarks.report import Cell
from benchmarks.workload import THREADS, Workload
from kvkeep import Store
from kvkeep.layout.pages import Pages
from kvkeep.transfer.choice import mover_for
from kvkeep.transfer.mover import Mover, Piece
from kvkeep.transfer.portable import PortableMover

_ROUNDS = 15
_LIMIT = "pinned copy"


def run() -> list[Cell]:
    if not torch.cuda.is_available():
        raise SystemExit(f"this benchmark needs a GPU, and torch {torch.__version__} sees none")
    work = Workload(device="cuda")
    host = torch.empty(work.bytes, dtype=torch.uint8, pin_memory=True)
    pages = Pages(work.layers)
    with tempfile.TemporaryDirectory() as folder, Store(folder, work.tier_bytes, disk=0) as store:
        contenders = {
            "kvkeep": Bound(store, work).round_trip,
            "copies alone": partial(_mover_alone, mover_for(pages), work, host),
            "torch indexing": partial(_mover_alone, PortableMover(pages), work, host),
            _LIMIT: partial(_plain_copy, work, host, torch.empty_like(host, device="cuda")),
        }
        results = medians(contenders, _ROUNDS)

    rows = []
    for measure, figures in results.items():
        what, limits = f"{torch.cuda.get_device_name()}: {measure}", {_LIMIT: figures[_LIMIT]}
        goal, met = "≥ 85% of the limit", figures["kvkeep"] >= 0.85 * figures[_LIMIT]
        indexing = {"torch indexing": figures["torch indexing"]}
        rows.append(Cell(what, "GB/s", figures["kvkeep"], limits=limits, goal=goal, met=met))
        rows.append(
            Cell(f"{what}, copies alone", "GB/s", figures["copies alone"], indexing, limits)
        )
    return rows


def _plain_copy(work: Workload, host: torch.Tensor, device: torch.Tensor) -> dict[str, float]:
    return {
        "save": work.rate(lambda: host.copy_(device)),
        "load": work.rate(lambda: device.copy_(host)),
    }


def _mover_alone(mover: Mover, work: Workload, host: torch.Tensor) -> dict[str, float]:
    """With no keys and no index, which tells a slow transfer from slow bookkeeping."""
    rows = host.numpy().reshape(len(work.source), -1)
    step = mover.batch_bytes // rows.shape[1]

    def move(copy: Callable[..., None], blocks: list[int]) -> None:
        table, fence = np.array(blocks), mover.fence()
        pieces = [Piece(table[at:][:step], rows[at:][:step]) for at in range(0, len(rows), step)]
        list(pool.map(lambda piece: copy([piece], fence), pieces))

    with ThreadPoolExecutor(THREADS) as pool:
        return {
            "save": work.timed_save(lambda: move(mover.gather, work.source)),
            "load": work.timed_load(lambda: move(mover.scatter, work.target)),
        }
