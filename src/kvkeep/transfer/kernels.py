"""One Triton kernel for every layout: it moves bytes, and knows nothing of dtypes or layers."""

import threading

import numpy as np
import torch
import triton
import triton.language as tl

from kvkeep.layout.pages import Pages

_WIDEST = 16  # bytes that a GPU thread moves in one access
_TILE = 1024  # accesses a program
_launching = threading.Lock()  # Triton loads a kernel at its first launch, without a lock


class BlockMap:
    """Where each byte of a block lies, as a table on the device."""

    def __init__(self, pages: Pages) -> None:
        starts, strides, lengths = pages.runs().T
        columns = np.cumsum(lengths) - lengths
        self.width = int(np.gcd.reduce(np.concatenate([starts, strides, lengths, [_WIDEST]])))
        """The widest access that is aligned in every run."""
        self._block_bytes = pages.block_bytes
        table = np.column_stack([columns, starts - columns, strides])
        # This copy ends before it returns, so any stream may use the table.
        self._table = torch.from_numpy(table).to(pages.parts[0].device)

    def move(self, blocks: torch.Tensor, first: int, flat: torch.Tensor, *, gather: bool) -> None:
        """Launches a copy between `flat` and the bytes of `blocks`, from byte `first` of them on.

        The address and length of `flat`, and `first`, are multiples of `width`.
        """
        grid = (-(-len(flat) // (_TILE * self.width)),)
        sizes = (len(self._table), self._block_bytes, first, len(flat))
        with _launching:
            _move[grid](flat, blocks, self._table, *sizes, self.width, _TILE, gather)


# Triton reads the annotations, and would otherwise compile again for sizes such as 1 and 16.
@triton.jit(do_not_specialize=["runs", "block_bytes", "first", "size"])  # type: ignore[untyped-decorator]
def _move(
    flat: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    runs: tl.int32,
    block_bytes: tl.int64,
    first: tl.int64,
    size: tl.int64,
    width: tl.constexpr,
    tile: tl.constexpr,
    gather: tl.constexpr,
) -> None:
    at = (tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)) * width
    inside = at < size
    block = tl.load(blocks + (first + at) // block_bytes, inside)
    column = (first + at) % block_bytes

    # A binary search for the last run that starts at or before the column.
    run = tl.full((tile,), 0, tl.int32)
    candidates = runs
    while candidates > 1:
        half = candidates // 2
        run = tl.where(tl.load(table + 3 * (run + half)) <= column, run + half, run)
        candidates -= half
    address = tl.load(table + 3 * run + 1) + column + block * tl.load(table + 3 * run + 2)

    byte = tl.arange(0, width)[None, :]
    paged = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), width)[:, None] + byte
    staged = flat + at[:, None] + byte
    if gather:
        tl.store(staged, tl.load(paged, inside[:, None]), inside[:, None])
    else:
        tl.store(paged, tl.load(staged, inside[:, None]), inside[:, None])
