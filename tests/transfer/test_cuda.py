"""The CUDA path's logic, without a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton", reason="Triton exists for Linux only")

from kvkeep import Model, Store
from kvkeep.layout.pages import Pages
from kvkeep.transfer import kernels, pinning
from kvkeep.transfer.cuda import CudaMover
from kvkeep.transfer.mover import Piece
from kvkeep.transfer.portable import PortableMover
from tests.transfer.layouts import check_moves, layouts, noise, paged, pinned_for, rows_of, seeded
from tests.transfer.simulated_cuda import SimulatedCuda

TILE = 64


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedCuda(monkeypatch, TILE)


def steps(gpu):
    return [what for what, _ in gpu.calls]


def gather(mover, blocks):
    rows = np.zeros((len(blocks), mover.pages.block_bytes), np.uint8)
    mover.gather([Piece(np.array(blocks), rows)], mover.fence())
    return rows


@seeded(60)
@given(layouts(), st.booleans())
def test_any_layout_moves_bit_for_bit(gpu, layout, pinned):
    check_moves(CudaMover, layout, pinned=pinned)


def test_blocks_of_many_tiles_match_the_portable_path(gpu):
    pages = Pages(paged(3, 4, 5, 176)[0])
    assert pages.block_bytes > 4 * TILE * 16
    rows = gather(PortableMover(pages), [3, 0])
    mover = CudaMover(pages)
    np.testing.assert_array_equal(gather(mover, [3, 0]), rows)
    mover.scatter([Piece(np.array([1, 2]), rows)], mover.fence())
    np.testing.assert_array_equal(gather(PortableMover(pages), [1, 2]), rows)


def test_runs_of_several_segments_at_full_size(monkeypatch):
    SimulatedCuda(monkeypatch, 1024)
    layers, memory = paged(3, 9, 7, 400)
    blocks = [8, 1, 5, 0, 3, 3, 7]
    np.testing.assert_array_equal(gather(CudaMover(Pages(layers)), blocks), rows_of(memory, blocks))


@pytest.mark.parametrize(("direction", "stream"), [("gather", "out"), ("scatter", "in")])
def test_a_batch_is_one_launch_between_the_fence_and_its_end(gpu, direction, stream):
    mover = CudaMover(Pages(paged(8, 4, 16)[0]))
    rows = noise(4, mover.pages.block_bytes)
    pieces = [Piece(np.array([3, 0]), rows[2:]), Piece(np.array([1, 2]), rows[:2])]
    with pinned_for(mover, rows):
        getattr(mover, direction)(pieces, mover.fence())
    assert gpu.calls == [("wait", "engine"), ("launch", stream), ("wait", stream)]
    assert not gpu.bounces
    assert gpu.driver.thread.mode == 0


def test_only_rows_that_are_pinned_throughout_are_reached_directly(gpu):
    layers, memory = paged(2, 4, 64)
    mover, rows = CudaMover(Pages(layers)), np.zeros((4, 256), np.uint8)
    with pinned_for(mover, rows.ravel()[100:400]), pinned_for(mover, rows.ravel()[400:800]):
        mover.gather([Piece(np.array([n]), rows[n : n + 1]) for n in range(4)], mover.fence())
    np.testing.assert_array_equal(rows, rows_of(memory, range(4)))
    np.testing.assert_array_equal(np.vstack(gpu.bounces), rows[[0, 3]])
    assert not gpu.driver.registered
    assert not pinning.covers(rows[1].ctypes.data, rows[2].ctypes.data)


def test_a_gpu_that_cannot_use_the_hosts_addresses_copies_through_its_own(gpu):
    layers, memory = paged(2, 2, 64)
    other, rows = CudaMover(Pages(layers)), np.zeros((2, 256), np.uint8)
    gpu.driver.uses_host_pointers = False
    mover = CudaMover(Pages(layers))
    assert not mover.pin
    with pinned_for(other, rows):
        mover.gather([Piece(np.arange(2), rows)], mover.fence())
    np.testing.assert_array_equal(rows, rows_of(memory, range(2)))


def test_a_refused_registration_warns_once_and_copies_go_on(gpu, caplog):
    gpu.driver.refuses = True
    layers, memory = paged(2, 2, 64)
    mover, rows = CudaMover(Pages(layers)), np.zeros((2, 256), np.uint8)
    unpins = [mover.pin(row) for row in rows]
    mover.gather([Piece(np.arange(2), rows)], mover.fence())
    for unpin in unpins:
        unpin()
    np.testing.assert_array_equal(rows, rows_of(memory, range(2)))
    assert caplog.text.count("cannot be pinned") == 1


def test_many_threads_share_a_stream(gpu):
    layers, memory = paged(2, 28, 64)
    movers = [CudaMover(Pages(layers)) for _ in range(2)]
    with ThreadPoolExecutor(14) as pool:
        rows = list(pool.map(lambda block: gather(movers[block % 2], [block]), range(28)))
    np.testing.assert_array_equal(np.vstack(rows), rows_of(memory, range(28)))


def test_a_failed_call_waits_for_its_stream(gpu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("launch failed")

    layers, memory = paged(2, 2, 64)
    mover = CudaMover(Pages(layers))
    with monkeypatch.context() as broken:
        broken.setattr(kernels.BlockMap, "move", fail)
        with pytest.raises(RuntimeError, match="launch failed"):
            mover.scatter([Piece(np.array([0]), noise(1, 256))], mover.fence())
    assert steps(gpu) == ["wait", "wait"]
    mover.scatter([Piece(np.array([0]), rows := noise(1, 256))], mover.fence())
    np.testing.assert_array_equal(rows_of(memory, [0]), rows)


def test_layers_made_in_inference_mode_serve_other_threads(gpu):
    with torch.inference_mode():
        layers, memory = paged(2, 2, 64)
        mover = CudaMover(Pages(layers))
    rows = noise(1, 256, seed=1)
    mover.scatter([Piece(np.array([1]), rows)], mover.fence())
    np.testing.assert_array_equal(rows_of(memory, [1]), rows)


def test_a_fence_inside_a_graph_capture_is_refused(gpu):
    mover = CudaMover(Pages(paged(1, 2, 64)[0]))
    gpu.capturing = True
    with pytest.raises(RuntimeError, match="CUDA graph"):
        mover.fence()


def test_two_stores_register_their_memory_and_give_it_back(gpu, tmp_path):
    layers, memory = paged(2, 8, 16, 8)
    tokens, model = list(range(64)), Model(name="tiny", weights="none")
    with Store(tmp_path / "a", memory="1MiB") as first, Store(tmp_path / "b", memory=0) as second:
        for store in (first, second):
            cache = store.bind(layers, model)
            assert cache.save(tokens, [3, 1, 0, 2]).result() == 64
            memory[:, 4:] = 0
            assert cache.load(tokens, [4, 5, 6, 7]).result() == 64
            assert torch.equal(memory[:, 4:], memory[:, [3, 1, 0, 2]])
        assert len(gpu.driver.registered) >= 3
    assert not gpu.driver.registered
