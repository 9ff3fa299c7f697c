"""The CUDA path's logic, without a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given

pytest.importorskip("triton", reason="Triton exists for Linux only")

from kvkeep import Model, Store
from kvkeep.layout.pages import Pages
from kvkeep.transfer import cuda, kernels, pinning
from kvkeep.transfer.cuda import CudaMover
from kvkeep.transfer.mover import Piece
from kvkeep.transfer.portable import PortableMover
from tests.transfer.layouts import check_moves, layouts, noise, paged, rows_of, seeded
from tests.transfer.simulated_cuda import SimulatedCuda

BUFFER = 2048


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedCuda(monkeypatch, BUFFER)


def steps(gpu):
    return [what for what, _, _ in gpu.calls]


def gather(mover, blocks):
    rows = np.zeros((len(blocks), mover.pages.block_bytes), np.uint8)
    mover.gather([Piece(np.array(blocks), rows)], mover.fence())
    return rows


@seeded(100)
@given(layouts())
def test_any_layout_moves_bit_for_bit(gpu, layout):
    check_moves(CudaMover, layout)


def test_blocks_larger_than_the_buffer_match_the_portable_path(gpu):
    pages = Pages(paged(3, 4, 5, 176)[0])
    assert pages.block_bytes > 2 * BUFFER
    rows = gather(PortableMover(pages), [3, 0])
    mover = CudaMover(pages)
    np.testing.assert_array_equal(gather(mover, [3, 0]), rows)
    mover.scatter([Piece(np.array([1, 2]), rows)], mover.fence())
    np.testing.assert_array_equal(gather(PortableMover(pages), [1, 2]), rows)


def test_a_launch_of_many_programs(monkeypatch):
    SimulatedCuda(monkeypatch, 1 << 20)
    layers, memory = paged(3, 9, 7, 200)
    blocks = [8, 1, 5, 0, 3, 3, 7]
    np.testing.assert_array_equal(gather(CudaMover(Pages(layers)), blocks), rows_of(memory, blocks))


@pytest.mark.parametrize(
    ("direction", "order"), [("gather", ["launch", "copy"]), ("scatter", ["copy", "launch"])]
)
def test_a_batch_is_one_launch_and_one_copy_between_the_fence_and_its_end(gpu, direction, order):
    mover = CudaMover(Pages(paged(8, 4, 16)[0]))
    rows = noise(4, mover.pages.block_bytes)
    adjacent = [Piece(np.array([3, 0]), rows[:2]), Piece(np.array([1, 2]), rows[2:])]
    getattr(mover, direction)(adjacent, mover.fence())
    assert steps(gpu) == ["wait", *order, "wait"]
    fence, *others = (stream for _, stream, _ in gpu.calls)
    assert fence == "engine"
    assert len(set(others)) == 1 and "engine" not in others
    assert gpu.driver.thread.mode == 0


def test_copies_are_cut_where_registrations_end(gpu):
    layers, memory = paged(2, 4, 64)
    mover = CudaMover(Pages(layers))
    rows = np.zeros((4, 256), np.uint8)
    unpins = [mover.pin(rows.ctypes.data + start, 300) for start in (100, 400)]
    mover.gather([Piece(np.arange(4), rows)], mover.fence())
    np.testing.assert_array_equal(rows, rows_of(memory, range(4)))
    assert [len(span) for _, _, span in gpu.calls if span] == [100, 300, 300, 324]

    start = rows.ctypes.data
    unpins[0]()
    assert [len(span) for span in pinning.split(start, start + 1024)] == [400, 300, 324]
    unpins[1]()
    assert pinning.split(start, start + 1024) == [range(start, start + 1024)]
    assert not gpu.driver.registered


def test_a_refused_registration_warns_once_and_copies_go_on(gpu, caplog):
    gpu.driver.refuses = True
    layers, memory = paged(2, 2, 64)
    mover, rows = CudaMover(Pages(layers)), np.zeros((2, 256), np.uint8)
    unpins = [mover.pin(row.ctypes.data, 256) for row in rows]
    mover.gather([Piece(np.arange(2), rows)], mover.fence())
    for unpin in unpins:
        unpin()
    np.testing.assert_array_equal(rows, rows_of(memory, range(2)))
    assert caplog.text.count("cannot be pinned") == 1


def test_more_threads_than_streams_share_them(gpu):
    layers, memory = paged(2, 28, 64)
    movers = [CudaMover(Pages(layers)) for _ in range(2)]
    with ThreadPoolExecutor(14) as pool:
        rows = list(pool.map(lambda block: gather(movers[block % 2], [block]), range(28)))
    np.testing.assert_array_equal(np.vstack(rows), rows_of(memory, range(28)))
    assert len({stream for what, stream, _ in gpu.calls if what == "launch"}) == cuda._STREAMS


def test_a_failed_call_waits_for_its_stream_and_ends_its_turn(gpu, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("launch failed")

    layers, memory = paged(2, 2, 64)
    mover = CudaMover(Pages(layers))
    with monkeypatch.context() as broken:
        broken.setattr(kernels.BlockMap, "move", fail)
        with pytest.raises(RuntimeError, match="launch failed"):
            mover.scatter([Piece(np.array([0]), noise(1, 256))], mover.fence())
    assert steps(gpu) == ["wait", "copy", "wait"]
    mover.scatter([Piece(np.array([0]), rows := noise(1, 256))], mover.fence())
    np.testing.assert_array_equal(rows_of(memory, [0]), rows)


def test_buffers_made_in_inference_mode_serve_other_threads(gpu):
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
