from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given

from kvkeep.layout.pages import Pages
from kvkeep.tiers.memory.region import CHUNK, Region
from kvkeep.transfer import cuda
from kvkeep.transfer.choice import mover_for
from kvkeep.transfer.cuda import CudaMover
from kvkeep.transfer.mover import Piece
from kvkeep.transfer.portable import PortableMover
from tests.transfer.layouts import check_moves, layouts, noise, paged, rows_of, seeded

A_SECOND = 2_000_000_000  # cycles, roughly


def gather(mover, blocks, fence=None, rows=None):
    if rows is None:
        rows = np.zeros((len(blocks), mover.pages.block_bytes), np.uint8)
    mover.gather([Piece(np.array(blocks), rows)], fence or mover.fence())
    return rows


def elsewhere(task, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(task, *arguments).result()


@pytest.fixture
def engine(device):
    """A mover that has made its first copy, and the bytes that it moves."""
    layers, memory = paged(4, 32, 16, 128, device=device)
    mover = mover_for(Pages(layers))
    gather(mover, [0])
    with torch.cuda.device(device):
        yield mover, memory


def test_the_kernel_passes_its_proof(engine):
    assert type(engine[0]) is CudaMover


@pytest.mark.parametrize("path", [CudaMover, PortableMover])
@seeded(150)
@given(layout=layouts())
def test_any_layout_moves_bit_for_bit(device, path, layout):
    check_moves(path, layout, device)


def test_blocks_larger_than_the_buffer(device):
    layers, memory = paged(3, 3, cuda._BUFFER_BYTES // 4 + 8, device=device)
    mover = CudaMover(Pages(layers))
    rows = gather(mover, [2, 0])
    assert np.array_equal(rows, rows_of(memory, [2, 0]))
    mover.scatter([Piece(np.array([0, 1]), rows)], mover.fence())
    assert np.array_equal(rows, rows_of(memory, [0, 1]))


def test_blocks_more_than_4_gib_into_a_layer(device):
    layer = torch.empty((70_000, 1 << 16), dtype=torch.uint8, device=device)
    mover, rows = CudaMover(Pages([layer])), noise(2, 1 << 16)
    blocks = [69_999, 33_000]
    mover.scatter([Piece(np.array(blocks), rows)], mover.fence())
    assert np.array_equal(layer[blocks].cpu(), rows)
    assert np.array_equal(gather(mover, blocks), rows)


def test_a_gather_waits_for_the_work_before_its_fence(engine):
    mover, memory = engine
    memory.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(A_SECOND // 4)
        memory.fill_(7)
        fence = mover.fence()
    assert (elsewhere(gather, mover, [5], fence) == 7).all()


def test_a_scatter_waits_for_the_work_before_its_fence(engine):
    mover, memory = engine
    memory.fill_(1)
    rows = noise(1, mover.pages.block_bytes)
    torch.cuda._sleep(A_SECOND // 4)
    memory.fill_(7)
    elsewhere(mover.scatter, [Piece(np.array([5]), rows)], mover.fence())
    assert np.array_equal(rows_of(memory, [5]), rows)


def test_a_copy_does_not_wait_for_the_work_after_its_fence(engine):
    mover, memory = engine
    expected = rows_of(memory, [5])
    for _ in range(cuda._STREAMS):  # a stream's first allocation may wait for the device
        gather(mover, [0])
    fence = mover.fence()
    torch.cuda._sleep(3 * A_SECOND)
    rows = elsewhere(gather, mover, [5], fence)
    assert not torch.cuda.current_stream().query()
    assert np.array_equal(rows, expected)


def test_rows_that_span_registered_and_unregistered_memory(engine):
    mover, memory = engine
    region = Region(3 * CHUNK)
    whole = region.view(0, len(region))
    unpins = [mover.pin(whole.ctypes.data + start, CHUNK) for start in (0, CHUNK)]
    try:
        assert torch.from_numpy(whole).is_pinned()
        for edge in (CHUNK, 2 * CHUNK):
            rows = whole[edge - 4096 :][: 2 * mover.pages.block_bytes].reshape(2, -1)
            assert np.array_equal(gather(mover, [9, 3], rows=rows), rows_of(memory, [9, 3]))
            rows[:] = noise(*rows.shape, seed=edge)
            mover.scatter([Piece(np.array([1, 2]), rows)], mover.fence())
            assert np.array_equal(rows_of(memory, [1, 2]), rows)
    finally:
        for unpin in unpins:
            unpin()
    assert not torch.from_numpy(whole).is_pinned()


def test_a_failed_registration_leaves_no_error_behind(engine, caplog):
    mover, memory = engine
    whole = Region(CHUNK).view(0, CHUNK)
    caplog.set_level("DEBUG", "kvkeep")
    unpins = [mover.pin(whole.ctypes.data, CHUNK) for _ in range(2)]
    try:
        assert "ALREADY_REGISTERED" in caplog.text
        memory.fill_(7)  # a launch raises whatever error its thread was left with
        assert (gather(mover, [0]) == 7).all()
    finally:
        for unpin in unpins:
            unpin()


def test_more_threads_than_streams(engine):
    mover, memory = engine
    fence = mover.fence()

    def round_trips(block):
        for seed in range(20):
            rows = noise(1, mover.pages.block_bytes, seed=100 * block + seed)
            mover.scatter([Piece(np.array([block]), rows)], fence)
            assert np.array_equal(gather(mover, [block], fence), rows)
        return rows

    with ThreadPoolExecutor(14) as pool:
        last = np.vstack(list(pool.map(round_trips, range(14))))
    assert np.array_equal(rows_of(memory, range(14)), last)


def test_copies_and_registrations_beside_a_graph_capture(engine):
    mover, memory = engine
    fence, counter = mover.fence(), torch.zeros(1, device=memory.device).add_(1)
    whole = Region(CHUNK).view(0, CHUNK)
    rows = whole[: mover.pages.block_bytes].reshape(1, -1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
        unpin = elsewhere(mover.pin, whole.ctypes.data, CHUNK)
        elsewhere(gather, mover, [5], fence, rows)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            mover.fence()
    unpin()
    graph.replay()
    assert counter.item() == 2
    assert np.array_equal(rows, rows_of(memory, [5]))
