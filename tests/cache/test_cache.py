"""The interface for engines: groups, tables, starts and supplied keys."""

import pickle

import pytest
import torch

from kvkeep import Kind, Model
from kvkeep.cache import loading
from kvkeep.cache.job import NO_BLOCK, Blocks
from kvkeep.identity.chain import Chain
from kvkeep.layout.pages import Pages
from kvkeep.transfer.choice import mover_for
from tests.engine import MODEL, entry_files

CHAIN = Chain.from_tokens(range(64), 4)


class Pool:
    """Block `i` starts out filled with `i`."""

    def __init__(self, kind, block_tokens=4, **options):
        self.memory = torch.arange(64).repeat_interleave(2048).view(64, -1)
        pages = Pages([self.memory])
        self.group, self._mover = pages.group(kind, block_tokens, **options), mover_for(pages)

    def at(self, table):
        return Blocks(self._mover, list(table))

    def holds(self, blocks):
        return self.memory[list(blocks), -1].tolist()


@pytest.fixture
def hybrid(open_store):
    """Full attention for 64 tokens, and snapshots of the state at 24 and 48."""
    full, state = Pool(Kind.full()), Pool(Kind.state(), 8)
    cache = open_store(memory=0).open(MODEL, [full.group, state.group])
    snapshots = [NO_BLOCK, NO_BLOCK, 1, NO_BLOCK, NO_BLOCK, 2]
    assert cache.save(CHAIN, [full.at(range(16)), state.at(snapshots)]).result() == 48
    return cache, full, state


def test_a_hybrid_hits_only_at_its_snapshots(hybrid):
    cache, full, state = hybrid
    assert [cache.lookup(CHAIN.head(n)) for n in (23, 24, 47, 64)] == [0, 24, 24, 48]
    assert cache.load(CHAIN, [full.at(range(20, 36)), state.at(range(20, 28))]).result() == 48
    assert full.holds(range(20, 36)) == [*range(12), *range(32, 36)]
    assert state.holds(range(20, 28)) == [20, 21, 22, 23, 24, 2, 26, 27]


def test_a_lost_snapshot_falls_back_to_the_one_before(hybrid, folder):
    cache, full, state = hybrid
    entry_files(folder)[-1].unlink()
    assert cache.load(CHAIN, [full.at(range(20, 36)), state.at(range(20, 28))]).result() == 24
    assert full.holds(range(20, 33)) == [*range(6), *[0] * 6, 32]
    assert state.holds([22]) == [1]


def test_a_group_without_a_table_is_no_hit(hybrid):
    cache, full, _ = hybrid
    assert cache.load(CHAIN, [full.at(range(20, 36)), None]).result() == 0


def test_a_layout_needs_no_tensors(hybrid, open_store):
    model, layout = pickle.loads(pickle.dumps((MODEL, hybrid[0].layout)))
    assert open_store().open(model, layout).lookup(CHAIN) == 48


def test_a_load_leaves_what_the_engine_has(open_store):
    pool = Pool(Kind.full())
    cache = open_store().open(MODEL, [pool.group])
    assert cache.save(CHAIN, [pool.at([NO_BLOCK] * 4 + [4, 5])]).result() == 0
    assert [cache.lookup(CHAIN, start) for start in (0, 12, 16, 32)] == [0, 12, 24, 32]
    assert cache.load(CHAIN, [pool.at(range(20, 36))], start=20).result() == 24
    assert pool.holds(range(23, 27)) == [23, 24, 5, 26]


def test_a_hit_goes_on_wherever_the_tiers_take_turns(open_store):
    pool = Pool(Kind.full())
    tiers = [open_store(**{off: 0}).open(MODEL, [pool.group]) for off in ("disk", "memory")]
    for first in (0, 2, 4, 6, 8, 12):
        tiers[first // 2 % 2].save(CHAIN, [pool.at([NO_BLOCK] * first + [1, 2])]).result()
    cache = open_store().open(MODEL, [pool.group])
    assert [cache.lookup(CHAIN, start) for start in (0, 8, 40, 48)] == [40, 40, 40, 56]


@pytest.mark.parametrize(
    ("lacking", "start", "length", "holds"),
    [
        (15, 0, 60, [-1, *range(1, 15), 35]),
        (1, 8, 64, [20, 21, *range(2, 16)]),
        (1, 0, 4, [-1, 21, 0, 0, *range(24, 36)]),
    ],
)
def test_a_long_load_that_starts_before_it_knows_its_length(
    open_store, monkeypatch, lacking, start, length, holds
):
    monkeypatch.setattr(loading, "_LEAST_HEAD_BYTES", 1)
    pool = Pool(Kind.full())
    pool.memory[0] = -1  # so that it differs from a zeroed block
    cache = open_store().open(MODEL, [pool.group])
    cache.save(CHAIN, [pool.at(NO_BLOCK if n == lacking else n for n in range(16))]).result()
    assert cache.load(CHAIN, [pool.at(range(20, 36))], start).result() == length
    assert pool.holds(range(20, 36)) == holds


def test_replicated_groups_are_stored_once_for_all_ranks(open_store):
    store, latent, state = open_store(), Pool(Kind.full(), replicated=True), Pool(Kind.state())
    first, second = (store.open(Model("m", "w", r, 2), [latent.group, state.group]) for r in (0, 1))
    first.save(CHAIN, [latent.at(range(16)), state.at(range(16))]).result()
    assert [mask.sum() for mask in second.stored(CHAIN)] == [16, 0]


def test_a_chain_of_supplied_keys_saved_in_parts_goes_from_its_tail(open_store):
    pool = Pool(Kind.full())
    cache = open_store(memory=16 * 16384, disk=0).open(MODEL, [pool.group])
    keys = [bytes([n]) for n in range(16)]
    at = cache.resume(Chain.from_keys([], 4))
    for first in range(0, 16, 4):
        part = Chain.from_keys(keys[first : first + 4], 4)
        assert cache.save(part, [pool.at(range(first, first + 4))], at).result() == 16
        at = at.after(part)
    cache.save(CHAIN.head(20), [pool.at(range(5))]).result()
    assert cache.lookup(Chain.from_keys(keys, 4)) == 44


def test_clear_takes_one_model_only(open_store):
    store, pool = open_store(), Pool(Kind.full())
    caches = [store.open(Model(name, "w"), [pool.group]) for name in "ab"]
    for cache in caches:
        cache.save(CHAIN, [pool.at(range(16))])
    caches[0].clear()
    assert [cache.lookup(CHAIN) for cache in caches] == [0, 64]


def test_tensors_of_another_layout_are_refused(hybrid):
    other = Blocks(mover_for(Pages([torch.zeros(64, 4096)])), [0])
    with pytest.raises(ValueError, match="another layout"):
        hybrid[0].load(CHAIN, [other, None])
