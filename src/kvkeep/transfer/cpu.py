"""The CPU path: one pass over the bytes, in one NumPy call an entry.

The tensors' memory is seen as a single array, so that one call covers all layers. That matters
because each call has to win the GIL back, which takes 5 ms while the engine's thread runs Python.
"""

import bisect
import itertools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from kvkeep.arrays import Bytes, Ints
from kvkeep.layout.pages import Pages, Runs, runs_of
from kvkeep.transfer.mover import Mover, Piece

_SHORTEST_TAKE = 64  # bytes a row; below that the index outweighs the data
_WORTH_A_CALL = 256 << 10


class CpuMover(Mover):
    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self._runs = [runs_of(part) for part in pages.parts]
        self._addresses = sorted(int(runs.starts[0]) for runs in self._runs)
        self._spans_by_side: dict[int, list[_Span]] = {}

    def gather(self, pieces: Sequence[Piece], after: object) -> None:
        for blocks, rows in pieces:
            for span in self._spans(rows):
                span.gather(blocks, rows[:, span.columns])

    def scatter(self, pieces: Sequence[Piece], after: object) -> None:
        for blocks, rows in pieces:
            for span in self._spans(rows):
                span.scatter(blocks, rows[:, span.columns])

    def _spans(self, rows: Bytes) -> list["_Span"]:
        """Spans that lie wholly below or above `rows`: NumPy copies twice if they might overlap."""
        host = rows.ctypes.data
        side = bisect.bisect(self._addresses, host)
        if side not in self._spans_by_side:
            spans: list[_Span] = []
            for _, alike in itertools.groupby(self._runs, lambda r: (r.length, r.starts[0] < host)):
                column = spans[-1].columns.stop if spans else 0
                spans.append(_Span(list(alike), self.pages.blocks, column))
            self._spans_by_side[side] = spans
        return self._spans_by_side[side]


class _Span:
    """Runs of one length, and the address range that holds them in every block."""

    def __init__(self, runs: list[Runs], blocks: int, column: int) -> None:
        length = runs[0].length
        starts = np.concatenate([r.starts for r in runs])
        low = int(starts.min())
        self._starts = starts - low
        self._strides = np.concatenate([np.full(len(r.starts), r.stride) for r in runs])
        self.columns = slice(column, column + len(starts) * length)

        size = int((self._starts + (blocks - 1) * self._strides).max()) + length
        interface = {"version": 3, "data": (low, False), "shape": (size,), "typestr": "|u1"}
        memory = np.asarray(SimpleNamespace(__array_interface__=interface))
        # Row i is the run that starts at byte i.
        self._run_at = np.lib.stride_tricks.sliding_window_view(memory, length, writeable=True)
        # `take` alone writes to a given array, but it needs rows that do not overlap.
        self._unit = int(np.gcd.reduce(np.concatenate(([length], self._starts, self._strides))))
        self._units = memory.reshape(-1, self._unit)
        self._units_of_run = np.arange(length // self._unit)

    def gather(self, blocks: Ints, rows: Bytes) -> None:
        starts = self._starts_in(blocks)
        if self._unit >= _SHORTEST_TAKE and rows.flags.c_contiguous:
            self._take(starts, rows)
        elif self._unit >= _SHORTEST_TAKE and rows.shape[1] >= _WORTH_A_CALL:
            for block_starts, row in zip(starts, rows, strict=True):
                self._take(block_starts, row)
        else:
            rows[...] = self._run_at[starts].reshape(rows.shape)

    def scatter(self, blocks: Ints, rows: Bytes) -> None:
        starts = self._starts_in(blocks)
        self._run_at[starts] = rows.reshape(*starts.shape, -1)

    def _starts_in(self, blocks: Ints) -> Ints:
        starts: Ints = self._starts + blocks[:, None] * self._strides
        return starts

    def _take(self, starts: Ints, out: Bytes) -> None:
        units = (starts.reshape(-1, 1) // self._unit + self._units_of_run).ravel()
        # The default mode would copy through a buffer. Blocks were checked on the way in.
        self._units.take(units, axis=0, out=out.reshape(-1, self._unit), mode="clip")
