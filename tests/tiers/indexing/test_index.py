"""Eviction and budgets, which both tiers get from the index."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep import Model
from tests.engine import BLOCK_BYTES, Engine, prompt, stored_bytes

ENTRY = 2 * BLOCK_BYTES


@pytest.fixture(params=[(32 * ENTRY, 0), (0, 32 * (ENTRY + 4096))], ids=["memory", "disk"])
def new_engine(request, open_store):
    """Engines with a store each, on one tier that holds 64 blocks."""
    return lambda **options: Engine(open_store(*request.param), **options)


def test_a_prompt_longer_than_the_budget_keeps_its_head(new_engine):
    engine = new_engine()
    assert engine.save(prompt(1, 200)) == engine.load(prompt(1, 200)) == 64


def test_a_chain_saved_in_steps_still_goes_from_its_tail(new_engine):
    engine = new_engine()
    for blocks in range(8, 65, 8):
        engine.save(prompt(1, blocks))
    engine.save(prompt(2, 20))
    assert [engine.load(prompt(1, 64)), engine.load(prompt(2, 20))] == [44, 20]


@pytest.mark.parametrize("use", [Engine.load, Engine.save])
def test_the_least_recently_used_chain_goes_first(new_engine, use):
    engine = new_engine()
    engine.save(prompt(1, 32))
    engine.save(prompt(2, 32))
    use(engine, prompt(1, 32))
    engine.save(prompt(3, 32))
    assert [engine.lookup(prompt(seed, 32)) for seed in (1, 2, 3)] == [32, 0, 32]


def test_a_shared_head_outlives_its_branches(new_engine):
    engine = new_engine()
    for seed in range(2, 8):
        engine.save(prompt(1, 16) + prompt(seed, 24))
    engine.save(prompt(9, 48))
    assert engine.load(prompt(1, 16) + prompt(7, 24)) == 16


def test_stores_on_one_folder_have_one_budget(new_engine, folder):
    engines = [new_engine() for _ in range(4)]
    for seed, engine in enumerate(engines):
        engine.save(prompt(seed, 32))
    assert [engines[0].load(prompt(seed, 32)) for seed in range(4)] == [0, 0, 32, 32]
    assert stored_bytes(folder) <= 32 * (ENTRY + 4096)


def test_ranks_share_the_budget_for_the_head_of_a_long_prompt(new_engine):
    ranks = [new_engine(model=Model("m", "w", rank, 2)) for rank in (0, 1)]
    for rank in ranks:
        rank.save(prompt(1, 200))
    assert [rank.load(prompt(1, 200)) for rank in ranks] == [32, 32]


def test_other_weights_do_evict_the_same_prompt(new_engine):
    new_engine(model=Model("m", "old")).save(prompt(1, 64))
    assert new_engine(model=Model("m", "new")).save(prompt(1, 64)) == 64


def test_replicas_that_save_one_long_prompt_at_once_keep_its_head(new_engine):
    replicas = [new_engine() for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda replica: replica.save(prompt(1, 200)), replicas))
    assert replicas[0].load(prompt(1, 200)) >= 30
