import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvkeep import Model, Store
from tests.transfer.layouts import paged

MODEL = Model(name="tiny", weights="none")
BLOCKS = 100
TOKENS = list(range(16 * BLOCKS))


@pytest.fixture
def kv(device, caplog):
    """Blocks of 480 KB, so that entries and rows lie across the ends of registrations."""
    yield paged(5, 2 * BLOCKS, 16, 3000, device=device)
    assert not caplog.get_records("call")


def halves():
    order = random.Random(0).sample(range(2 * BLOCKS), 2 * BLOCKS)
    return order[:BLOCKS], order[BLOCKS:]


def check_load(store, layers, memory):
    source, target = halves()
    saved = memory[:, source]
    memory[:, target] = 0
    assert store.bind(layers, MODEL).load(TOKENS, target).result() == len(TOKENS)
    assert torch.equal(memory[:, target], saved)
    assert torch.equal(memory[:, source], saved)


def save(store, layers):
    assert store.bind(layers, MODEL).save(TOKENS, halves()[0]).result() == len(TOKENS)


@pytest.mark.parametrize("memory", [0, "20MiB", "128MiB"])
def test_a_prompt_comes_back_at_once_and_in_a_new_store(tmp_path, kv, memory):
    with Store(tmp_path, memory=memory) as store:
        save(store, kv[0])
        check_load(store, *kv)
    with Store(tmp_path, memory=memory) as store:
        check_load(store, *kv)


def test_closing_one_store_leaves_another_working(tmp_path, kv):
    with Store(tmp_path, memory="128MiB", disk=0) as staying:
        with Store(tmp_path, memory="128MiB", disk=0) as leaving:
            save(leaving, kv[0])
            check_load(staying, *kv)
        check_load(staying, *kv)


@pytest.fixture
def running(tmp_path, kv, device):
    """A round trip in a store whose kernels, streams and memory are past their first use."""
    with Store(tmp_path, memory="256MiB", policy="lru") as store, torch.cuda.device(device):
        cache, (source, target) = store.bind(kv[0], MODEL), halves()

        def round_trip(salt):
            assert cache.save(TOKENS, source, salt).result() == len(TOKENS)
            assert cache.load(TOKENS, target, salt).result() == len(TOKENS)

        for salt in "abcdefgh":
            round_trip(salt)
        store.flush()
        kv[1][:, target] = 0
        torch.cuda.synchronize()
        yield round_trip
        assert torch.equal(kv[1][:, target], kv[1][:, source])


def test_a_round_trip_does_not_wait_for_another_stream(running):
    with torch.cuda.stream(busy := torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000_000)  # cycles: about five seconds
    running("new")
    assert not busy.query()


def test_a_graph_is_captured_and_replayed_beside_round_trips(running, device):
    counter, graph = torch.zeros(1, device=device).add_(1), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as thread:
        with torch.cuda.graph(graph):
            counter.add_(1)
            thread.submit(running, "captured").result()
        moving, replays = thread.submit(running, "replayed"), 0
        while not (replays and moving.done()):
            graph.replay()
            replays += 1
        moving.result()
    assert counter.item() == 1 + replays


def test_gpu_memory_does_not_grow_with_the_prompt(tmp_path, device):
    layer, tokens = torch.ones((2048, 16, 1 << 15), dtype=torch.uint8, device=device), 16 * 2048
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    with Store(tmp_path, memory="2GiB", disk=0) as store:
        cache = store.bind([layer], MODEL)
        for move in (cache.save, cache.load):
            assert move(range(tokens), range(len(layer))).result() == tokens
    assert torch.cuda.max_memory_allocated(device) - before <= 80 << 20
