from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from llvmlite import binding

from kvkeep.layout.pages import Pages
from kvkeep.transfer import cpu_kernel
from kvkeep.transfer.cpu import CpuMover
from kvkeep.transfer.mover import Piece
from tests.transfer.layouts import check_moves, layouts, noise, paged, rows_of, seeded


@seeded(300)
@given(layouts())
def test_any_layout_moves_bit_for_bit(layout):
    check_moves(CpuMover, layout)


@pytest.mark.parametrize("length", [63, 64, 65, 255, 4096, 4099, 70_001])
@pytest.mark.parametrize("offset", [0, 1, 16, 63])
def test_long_runs_at_any_alignment(length, offset):
    before = noise(offset + 3 * length + 64)
    memory = torch.tensor(before)
    mover = CpuMover(Pages([memory[offset:][: 3 * length].view(3, length)]))
    host = np.zeros(length + 128, np.uint8)
    rows = host[64 - offset :][:length].reshape(1, length)

    mover.gather([Piece(np.array([2]), rows)], None)
    mover.scatter([Piece(np.array([1]), rows)], None)

    moved = before[offset + 2 * length :][:length]
    before[offset + length :][:length] = moved
    np.testing.assert_array_equal(memory, before)
    np.testing.assert_array_equal(host, np.pad(moved, (64 - offset, 64 + offset)))


def test_threads_share_a_mover():
    layers, memory = paged(4, 64, 16, 128)
    mover = CpuMover(Pages(layers))
    rows = np.zeros((64, mover.pages.block_bytes), np.uint8)
    pieces = [Piece(np.array([block]), rows[block : block + 1]) for block in range(64)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda piece: mover.gather([piece], None), pieces))
    np.testing.assert_array_equal(rows, rows_of(memory, range(64)))


@pytest.mark.parametrize("triple", ["arm64-apple-darwin", "aarch64-unknown-linux-gnu"])
def test_the_kernel_compiles_for_arm(triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine()
    code = machine.emit_assembly(binding.parse_assembly(str(cpu_kernel._module())))
    assert code.index("stnp") < code.index("dmb")  # streaming stores, then their barrier
