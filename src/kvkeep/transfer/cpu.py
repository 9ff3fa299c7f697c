"""The CPU path: one pass over the bytes, in one call a batch."""

from collections.abc import Sequence

import numpy as np

from kvkeep.layout.pages import Pages
from kvkeep.transfer.cpu_kernel import copy_kernel
from kvkeep.transfer.mover import Mover, Piece, places_of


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
        places, runs = places_of(pieces), self._runs
        self._kernel(places.ctypes.data, len(places), runs.ctypes.data, len(runs), to_engine)
