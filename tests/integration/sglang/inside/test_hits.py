"""Hit rules and ranks."""

import random

import pytest
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheFile,
    HiCacheStorageConfig,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)

from tests.integration.sglang.inside import parts


def write(storage, name, pool, keys):
    for key in keys:
        transfer = PoolTransfer(name, parts.slots(pool, [0]), keys=[key])
        assert storage.batch_set_v2([transfer]) == {name: [True]}


def trailing(name, pages):
    return PoolTransfer(name, keys=["_"] * pages, hit_policy=PoolHitPolicy.TRAILING_PAGES)


def test_every_mix_of_policies_agrees_with_the_file_back_end(tmp_path):
    pools = {name: parts.mha() for name in (PoolName.KV, PoolName.SWA, PoolName.DRAFT)}
    pools[PoolName.MAMBA] = parts.mamba()
    ours = parts.backend(pools[PoolName.KV], pools)
    config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, False, None)
    theirs = HiCacheFile(config, str(tmp_path / "file"))
    theirs.registered_pools = pools
    chance, lengths = random.Random(0), set()
    for _ in range(40):
        keys = parts.keys(8)
        for name, pool in pools.items():
            share = {PoolName.MAMBA: 0.5, PoolName.SWA: 0.8}.get(name, 0.95)
            present = [key for key in keys if chance.random() < share]
            for storage in (ours, theirs):
                write(storage, name, pool, present)
        rules = [
            trailing(PoolName.MAMBA, 1),
            trailing(PoolName.SWA, 3),
            PoolTransfer(PoolName.DRAFT),
        ]
        rules = chance.sample(rules, chance.randint(0, 3))
        got, expected = (storage.batch_exists_v2(keys, rules) for storage in (ours, theirs))
        assert got.kv_hit_pages == expected.kv_hit_pages
        assert got.restorable_prefix_pages == expected.restorable_prefix_pages
        assert got.extra_pool_hit_pages.items() >= expected.extra_pool_hit_pages.items()
        lengths.add(got.kv_hit_pages)
    assert len(lengths) > 5


def test_block_groups_report_whole_groups_and_never_limit_the_hit():
    pool, side, keys, grouped = parts.mha(), parts.compressed(), parts.keys(16), parts.keys(6)
    storage = parts.backend(pool, {PoolName.DEEPSEEK_V4_C4: side})
    write(storage, PoolName.KV, pool, keys)
    write(storage, PoolName.DEEPSEEK_V4_C4, side, grouped[:5])
    rule = PoolTransfer(PoolName.DEEPSEEK_V4_C4, keys=grouped, block_pages=4, group_pages=2)
    rule.hit_policy = PoolHitPolicy.BLOCK_GROUPS
    hit = storage.batch_exists_v2(keys, [rule])
    assert (hit.kv_hit_pages, hit.extra_pool_hit_pages[rule.name]) == (16, 8)


def test_a_main_pool_without_bytes_leaves_the_hit_to_its_side_pools():
    anchor, side, keys = parts.logical(), parts.compressed(), parts.keys(5)
    storage = parts.backend(anchor, {PoolName.DEEPSEEK_V4_C4: side})
    assert all(storage.batch_set_v1(keys, parts.slots(anchor, range(5))))
    write(storage, PoolName.DEEPSEEK_V4_C4, side, keys[:3])
    assert storage.batch_exists_v2(keys, [PoolTransfer(PoolName.DEEPSEEK_V4_C4)]).kv_hit_pages == 3


def test_mla_is_stored_once_and_read_by_every_rank(tmp_path):
    pools, keys = [parts.mla(), parts.mla()], parts.keys(4)
    ranks = [
        parts.backend(pool, tp_rank=rank, tp_size=2, is_mla_model=True)
        for rank, pool in enumerate(pools)
    ]
    pools[0].kv_buffer.normal_()
    slots = parts.slots(pools[0], range(4))
    assert all(ranks[0].batch_set_v1(keys, slots))
    assert all(ranks[1].batch_get_v1(keys, slots))
    assert pools[1].kv_buffer[slots].equal(pools[0].kv_buffer[slots])
    ranks[0].flush()
    assert all(ranks[1].batch_set_v1(keys, slots))
    ranks[1].flush()
    assert len(list(tmp_path.rglob("*.kv"))) == 1


@pytest.mark.parametrize(
    ("name", "make"), [(PoolName.MAMBA, parts.mamba), (PoolName.DRAFT, parts.mha)]
)
def test_sharded_pools_beside_mla_stay_with_their_rank(name, make):
    pool, side, keys = parts.mla(), make(), parts.keys(1)
    ranks = [
        parts.backend(pool, {name: side}, tp_rank=rank, tp_size=2, is_mla_model=True)
        for rank in range(2)
    ]
    write(ranks[0], PoolName.KV, pool, keys)
    write(ranks[0], name, side, keys)
    hits = [rank.batch_exists_v2(keys, [PoolTransfer(name)]).kv_hit_pages for rank in ranks]
    assert hits == [1, 0]
