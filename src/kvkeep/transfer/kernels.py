"""One Triton kernel for every layout: it moves bytes, and knows nothing of dtypes or layers.

It reads and writes the host's memory itself, across the link. A few programs fill the link, which
leaves the rest of the GPU, and its copy engines, to the model.
"""

import threading

import numpy as np
import torch
import triton
import triton.language as tl

from kvkeep.layout.pages import Pages

_WIDEST = 16  # bytes that a GPU thread moves in one access
_LONGEST_SEGMENT = 256  # accesses
_TILE, _WARPS = 4096, 16  # a program's accesses under way, and its groups of 32 threads
_GATHERERS, _SCATTERERS = 3, 4  # programs; a read of the host's memory waits for its answer
_launching = threading.Lock()  # Triton loads a kernel at its first launch, without a lock


class BlockMap:
    """A block's runs, cut into segments that are quick to find, as a table on the device."""

    def __init__(self, pages: Pages) -> None:
        runs = pages.runs()
        self.width = int(np.gcd.reduce(runs, axis=None, initial=_WIDEST))
        """The widest access that is aligned in every run."""
        mean = pages.block_bytes // len(runs) // self.width
        self._accesses = min(1 << (mean - 1).bit_length(), _LONGEST_SEGMENT)
        most = self._accesses * self.width
        counts = -(-runs[:, 2] // most)
        starts, strides, lengths = runs.repeat(counts, axis=0).T
        offsets = (np.arange(len(starts)) - (np.cumsum(counts) - counts).repeat(counts)) * most
        sizes = np.minimum(lengths - offsets, most)
        table = np.column_stack([starts + offsets, strides, np.cumsum(sizes) - sizes, sizes])
        # This copy ends before it returns, so any stream may use the table.
        self._table = torch.from_numpy(table).to(pages.parts[0].device)

    def move(self, places: torch.Tensor, *, gather: bool) -> None:
        """Launches copies for rows of (block, host address). Addresses are multiples of `width`."""
        programs = (_GATHERERS if gather else _SCATTERERS) * _WIDEST // self.width
        segments = len(self._table)
        sizes = (segments, len(places) * segments, self.width, self._accesses, _TILE)
        with _launching:
            _move[(programs,)](places, self._table, *sizes, gather, num_warps=_WARPS)


# Triton reads the annotations, and would otherwise compile again for sizes such as 1 and 16.
@triton.jit(do_not_specialize=["in_a_block", "in_all"])  # type: ignore[untyped-decorator]
def _move(
    places: tl.tensor,
    table: tl.tensor,
    in_a_block: tl.int32,
    in_all: tl.int32,
    width: tl.constexpr,
    accesses: tl.constexpr,
    tile: tl.constexpr,
    gather: tl.constexpr,
) -> None:
    lane, byte = tl.arange(0, tile), tl.arange(0, width)[None, :]
    offset, in_a_tile = lane % accesses * width, tile // accesses
    first = tl.program_id(0) * in_a_tile
    while first < in_all:
        number = first + lane // accesses
        place = places + 2 * (tl.minimum(number, in_all - 1) // in_a_block)
        segment = table + 4 * (number % in_a_block)
        paged = tl.load(segment) + tl.load(place) * tl.load(segment + 1) + offset
        host = tl.load(place + 1) + tl.load(segment + 2) + offset
        inside = ((number < in_all) & (offset < tl.load(segment + 3)))[:, None]

        paged = tl.multiple_of(paged.to(tl.pointer_type(tl.uint8)), width)[:, None] + byte
        host = tl.multiple_of(host.to(tl.pointer_type(tl.uint8)), width)[:, None] + byte
        if gather:
            tl.store(host, tl.load(paged, inside), inside)
        else:
            tl.store(paged, tl.load(host, inside), inside)
        first += tl.num_programs(0) * in_a_tile
