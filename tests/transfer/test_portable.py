import numpy as np
import torch
from hypothesis import given

from kvkeep.layout.pages import Pages
from kvkeep.transfer.mover import Piece
from kvkeep.transfer.portable import PortableMover
from tests.transfer.layouts import check_moves, layouts, noise, paged, rows_of, seeded


@seeded(300)
@given(layouts())
def test_any_layout_moves_bit_for_bit(layout):
    check_moves(PortableMover, layout)


def test_writes_to_tensors_made_in_inference_mode():
    with torch.inference_mode():
        layers, memory = paged(2, 3, 8)
    mover = PortableMover(Pages(layers))
    rows = noise(1, mover.pages.block_bytes, seed=1)
    mover.scatter([Piece(np.array([2]), rows)], mover.fence())
    np.testing.assert_array_equal(rows_of(memory, [2]), rows)
