"""Picks the fastest path for some pages, and proves it before it is trusted."""

import logging

import numpy as np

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
    path = _fastest_path(pages)
    case = (path, pages.signature, pages.parts[0].device)
    if case not in _proven:
        if not _round_trips(path, pages):
            if path is PortableMover or not _round_trips(PortableMover, pages):
                raise RuntimeError(f"copies on {pages.parts[0].device} do not keep every bit")
            log.warning("kvkeep: %s failed its round trip; using torch indexing", path.__name__)
            path = PortableMover
        _proven[case] = path
    return _proven[case](pages)


def _fastest_path(pages: Pages) -> type[Mover]:
    runs = sum(block_bytes_of(part) // run_length(part) for part in pages.parts)
    devices = {part.device for part in pages.parts}
    if len(devices) > 1 or pages.block_bytes < runs * _SHORTEST_MEAN_RUN:
        return PortableMover
    if devices.pop().type == "cpu":
        return CpuMover
    return PortableMover


def _round_trips(path: type[Mover], pages: Pages) -> bool:
    """Writes a block to a small twin of `pages`, and reads it by this path and by torch."""
    twin = Pages([part.new_empty((2, *part.shape[1:])) for part in pages.parts])
    pattern = np.random.default_rng(0).integers(256, size=(1, twin.block_bytes), dtype=np.uint8)
    mover = path(twin)
    mover.scatter([Piece(np.array([1]), pattern)], mover.fence())
    return all(np.array_equal(_read(m, 1), pattern) for m in (mover, PortableMover(twin)))


def _read(mover: Mover, block: int) -> Bytes:
    rows = np.empty((1, mover.pages.block_bytes), np.uint8)
    mover.gather([Piece(np.array([block]), rows)], mover.fence())
    return rows
