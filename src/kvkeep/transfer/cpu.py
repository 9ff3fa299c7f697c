"""The CPU path: one pass over the bytes, in one call a batch."""

from collections.abc import Sequence

import numpy as np

from kvkeep.layout.pages import Pages
from kvkeep.transfer.cpu_kernel import copy_kernel
from kvkeep.transfer.mover import Mover, Piece


class CpuMover(Mover):
    batch_bytes = (1 << 20, 32 << 20)

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self._kernel = copy_kernel()
        runs = pages.runs()
        self._runs = np.column_stack([runs, np.roll(runs[:, :2], -1, axis=0)])

    def gather(self, pieces: Sequence[Piece], after: object) -> None:
        self._copy(pieces, to_engine=False)

    def scatter(self, pieces: Sequence[Piece], after: object) -> None:
        self._copy(pieces, to_engine=True)

    def _copy(self, pieces: Sequence[Piece], *, to_engine: bool) -> None:
        pairs: list[tuple[int, int]] = []
        for blocks, rows in pieces:
            first, step = rows.ctypes.data, self.pages.block_bytes
            pairs += zip(blocks.tolist(), range(first, first + rows.nbytes, step), strict=True)
        table, runs = np.array(pairs, np.int64), self._runs
        self._kernel(table.ctypes.data, len(table), runs.ctypes.data, len(runs), to_engine)
