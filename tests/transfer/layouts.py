"""Random layouts, and the check that every transfer path must pass on them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from kvkeep.layout.pages import Pages
from kvkeep.transfer.mover import Piece

DTYPES = [
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.uint8,
    torch.int64,
    torch.bool,
    torch.complex64,
    torch.complex128,
]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


@dataclass
class View:
    """A tensor in some memory. Offset and strides count elements."""

    dtype: torch.dtype
    shape: list[int]
    strides: list[int]
    offset: int

    def of(self, memory):
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


@dataclass
class Layout:
    layers: list[list[View]]
    block_axis: int
    memory_bytes: int
    blocks: list[int]
    """The blocks to move."""
    cuts: list[int]
    """Where they are divided into pieces."""
    gap: int
    """Bytes before each piece's rows."""


@st.composite
def layouts(draw, count=None):
    """Views of one storage with any axis order, padding and alignment, some of them shared."""
    count, block_axis = count or draw(st.integers(1, 5)), draw(st.sampled_from([0, 1, -1]))
    aligned = draw(st.booleans())
    views, end = [], 0
    for _ in range(draw(st.integers(1, 4))):
        dtype = draw(st.sampled_from(DTYPES))
        shape = draw(st.lists(st.integers(1, 3), min_size=block_axis == 1, max_size=2))
        shape += draw(st.sampled_from([[16], [48]] if aligned else [[], [5], [16], [67]]))
        shape.insert(len(shape) if block_axis == -1 else block_axis, count)
        order = list(range(len(shape)))
        if draw(st.booleans()):
            order = draw(st.permutations(order))
        strides, extent = [0] * len(shape), 1 if aligned else draw(st.sampled_from([1, 1, 2]))
        for axis in reversed(order):
            strides[axis] = extent
            extent *= shape[axis] + draw(st.sampled_from([0, 0, 16 if aligned else 1]))
        offset = end // dtype.itemsize + (0 if aligned else draw(st.integers(0, 3)))
        views.append(View(dtype, shape, strides, offset))
        end = math.ceil((offset + extent) * dtype.itemsize / 16) * 16
    shared = draw(st.lists(st.sampled_from(views), max_size=2))
    blocks = draw(st.lists(st.integers(0, count - 1), min_size=1, unique=True))
    cuts = sorted(draw(st.lists(st.integers(0, len(blocks)), max_size=2)))
    layers = [views[:2], views[2:], shared]
    return Layout(layers, block_axis, end + 16, blocks, cuts, draw(st.sampled_from([0, 0, 3, 64])))


def noise(*shape, seed=0):
    """Every bit pattern, and so every kind of NaN."""
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def places(pages, memory):
    """For each block, where in `memory` its bytes lie, worked out from the strides alone."""
    columns = []
    for part in pages.parts:
        steps = np.array(part.stride()) * part.element_size()
        elements = np.tensordot(steps, np.indices(part.shape), 1) + part.data_ptr()
        own = elements[..., None] - memory.data_ptr() + np.arange(part.element_size())
        columns.append(own.reshape(pages.blocks, -1))
    return np.hstack(columns)


def check_moves(path, layout, device="cpu"):
    """The right bytes move in both directions, and no other byte changes on either side."""
    engine = noise(layout.memory_bytes)
    memory = torch.tensor(engine, device=device)
    layers = [[view.of(memory) for view in layer] for layer in layout.layers]
    pages = Pages(layers, layout.block_axis)
    mover, place = path(pages), places(pages, memory)

    host = noise(len(layout.blocks) * pages.block_bytes + 4 * layout.gap, seed=1)
    expected, pieces, end = host.copy(), [], 0
    for blocks in np.split(np.array(layout.blocks), layout.cuts):
        if len(blocks):
            span = slice(end + layout.gap, end + layout.gap + len(blocks) * pages.block_bytes)
            pieces.append(Piece(blocks, host[span].reshape(len(blocks), -1)))
            expected[span], end = engine[place[blocks]].ravel(), span.stop
    mover.gather(pieces, mover.fence())
    np.testing.assert_array_equal(host, expected)
    np.testing.assert_array_equal(memory.cpu(), engine)

    host[:] = noise(len(host), seed=2)
    for piece in pieces:
        engine[place[piece.blocks]] = piece.rows
    mover.scatter(pieces, mover.fence())
    np.testing.assert_array_equal(memory.cpu(), engine)
    np.testing.assert_array_equal(host, noise(len(host), seed=2))


def paged(layers, *shape, device="cpu", seed=0):
    """Plain bf16 layers full of noise, and their bytes."""
    memory = torch.tensor(noise(layers, *shape[:-1], 2 * shape[-1], seed=seed), device=device)
    return list(memory.view(torch.bfloat16)), memory


def rows_of(memory, blocks):
    """What a mover makes of those blocks of `paged` memory with fewer than 11 layers."""
    return memory[:, list(blocks)].transpose(0, 1).reshape(len(blocks), -1).cpu().numpy()
