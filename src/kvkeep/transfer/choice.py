"""Picks the fastest path for some pages, and proves it before it is trusted."""

import logging

import numpy as np
import torch

from kvkeep.arrays import Bytes
from kvkeep.layout.pages import Pages, block_bytes_of, run_length
from kvkeep.transfer.cpu import CpuMover
from kvkeep.transfer.mover import Mover, Piece
from kvkeep.transfer.portable import PortableMover

log = logging.getLogger("kvkeep")

_SHORTEST_MEAN_RUN = 16  # bytes; below that, the table of runs outweighs the data
_proven: dict[object, type[Mover]] = {}


def mover_for(pages: Pages) -> Mover:
    """Leaves the engine's memory alone, so this is safe while the engine runs."""
    fast = _suits_a_kernel(pages)
    case = (fast, pages.signature, pages.parts[0].device)
    if case not in _proven:
        _proven[case] = _kernel_or_portable(pages) if fast else _prove(PortableMover, pages)
    return _proven[case](pages)


def _suits_a_kernel(pages: Pages) -> bool:
    runs = sum(block_bytes_of(part) // run_length(part) for part in pages.parts)
    device, *others = {part.device for part in pages.parts}
    # torch calls AMD's devices "cuda" too.
    known = device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)
    return known and not others and pages.block_bytes >= runs * _SHORTEST_MEAN_RUN


def _kernel_or_portable(pages: Pages) -> type[Mover]:
    device = pages.parts[0].device
    try:
        return _prove(_kernel_path(device), pages)
    except Exception as error:  # noqa: BLE001 - a missing or broken compiler may raise anything
        log.warning(
            "kvkeep: copies on %s use torch indexing, which is slower, as the kernel failed: %r",
            device,
            error,
        )
    return _prove(PortableMover, pages)


def _kernel_path(device: torch.device) -> type[Mover]:
    if device.type == "cpu":
        return CpuMover
    from kvkeep.transfer.cuda import CudaMover  # noqa: PLC0415 - imports Triton

    return CudaMover


def _prove(path: type[Mover], pages: Pages) -> type[Mover]:
    """Writes a block to a small twin of `pages`, and reads it by this path and by torch."""
    twin = Pages([part.new_empty((2, *part.shape[1:])) for part in pages.parts])
    pattern = np.random.default_rng(0).integers(256, size=(1, twin.block_bytes), dtype=np.uint8)
    mover = path(twin)
    mover.scatter([Piece(np.array([1]), pattern)], mover.fence())
    if not all(np.array_equal(_read(m, 1), pattern) for m in (mover, PortableMover(twin))):
        raise RuntimeError(f"copies on {twin.parts[0].device} do not keep every bit")
    return path


def _read(mover: Mover, block: int) -> Bytes:
    rows = np.zeros((1, mover.pages.block_bytes), np.uint8)
    mover.gather([Piece(np.array([block]), rows)], mover.fence())
    return rows
