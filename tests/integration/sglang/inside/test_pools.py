"""Every kind of host pool, checked by SGLang's own reading of a page."""

import ctypes
from functools import partial

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer

from tests.integration.sglang.inside import parts

PAGE_FIRST = ["page_first", "page_first_direct"]
COMMON = [*PAGE_FIRST, "layer_first"]
POOLS = [
    *(partial(parts.mha, layout, n) for layout in [*COMMON, "page_head"] for n in (1, 4, 64)),
    *(partial(parts.mla, layout, n) for layout in COMMON for n in (1, 4)),
    partial(parts.mha, dtype=torch.float8_e4m3fn),
    *(partial(parts.mamba, layout) for layout in PAGE_FIRST),
    *(
        partial(make, layout)
        for make in (parts.keys_only, parts.indexer, parts.compressed, parts.compressor_state)
        for layout in COMMON
    ),
]
SOURCES, TARGETS = [5, 2, 9], [7, 0, 11]


def noise(pool):
    page = pool.get_dummy_flat_data_page()
    return torch.randint(256, (page.nbytes,), dtype=torch.uint8).view(page.dtype)


def fill(pool):
    for page in range(12):
        pool.set_from_flat_data_page(page * pool.page_size, noise(pool))


def pages_of(pool):
    flat = (pool.get_data_page(page * pool.page_size) for page in range(12))
    return [page.view(torch.uint8).numpy().tobytes() for page in flat]


def moved(pages):
    return [pages[dict(zip(TARGETS, SOURCES, strict=True)).get(n, n)] for n in range(len(pages))]


@pytest.mark.parametrize("make", POOLS, ids=lambda make: f"{make.func.__name__}{make.args}")
def test_pages_arrive_whole_and_their_neighbours_are_untouched(make):
    pool, keys = make(), parts.keys(3)
    fill(pool)
    before = pages_of(pool)
    storage = parts.backend(parts.logical(), {PoolName.SWA: pool})
    for call, pages in ((storage.batch_set_v2, SOURCES), (storage.batch_get_v2, TARGETS)):
        transfer = PoolTransfer(PoolName.SWA, parts.slots(pool, pages), keys=keys)
        assert call([transfer]) == {PoolName.SWA: [True] * 3}
    assert pages_of(pool) == moved(before)


@pytest.mark.parametrize("make", POOLS, ids=lambda make: f"{make.func.__name__}{make.args}")
def test_plain_and_zero_copy_calls_read_each_others_pages(make):
    pool, (zero_copy, plain, absent) = make(), parts.keys(3)
    fill(pool)
    storage, page = parts.backend(pool), noise(pool)
    assert storage.batch_set_v1([zero_copy], parts.slots(pool, [3])) == [True]
    assert storage.batch_set([plain], [page])
    assert storage.batch_get_v1([plain], parts.slots(pool, [4])) == [True]

    found, missing = storage.batch_get([zero_copy, absent])
    assert found.view(torch.uint8).numpy().tobytes() == pages_of(pool)[3]
    assert page.view(torch.uint8).numpy().tobytes() == pages_of(pool)[4]
    assert missing is None
    assert [storage.exists(key) for key in (plain, absent)] == [True, False]


@pytest.mark.parametrize("layout", PAGE_FIRST)
def test_keys_and_values_may_differ_in_width(layout):
    pool, keys = parts.mha(layout, v_head_dim=8), parts.keys(3)

    def pages():
        spans = (pool.get_page_buffer_meta(parts.slots(pool, [n])) for n in range(12))
        return [list(map(ctypes.string_at, *span)) for span in spans]

    for buffer in (pool.k_buffer, pool.v_buffer):
        buffer.normal_()
    before, storage = pages(), parts.backend(pool)
    assert all(storage.batch_set_v1(keys, parts.slots(pool, SOURCES)))
    assert all(storage.batch_get_v1(keys, parts.slots(pool, TARGETS)))
    assert pages() == moved(before)


def test_a_pool_of_an_unknown_kind_is_refused_by_name():
    pool = parts.mha()
    pool.__class__ = type("PoolWithScales", (type(pool),), {})
    with pytest.raises(ValueError, match="cannot store a PoolWithScales"):
        parts.backend(pool)


def test_arguments_that_do_not_fit_the_pool_are_errors():
    storage = parts.backend(parts.mha())
    with pytest.raises(ValueError, match="3 host slots cannot hold 2 pages"):
        storage.batch_set_v1(parts.keys(2), torch.arange(3))
    with pytest.raises(ValueError, match="a page has 1536 bytes, not 4"):
        storage.set("key", torch.zeros(1))
