"""Signposts and the search for them, on a dictionary."""

import itertools
import random

import numpy as np
import pytest

from kvkeep.arrays import as_keys, leading, stretches
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.remote import signposts
from kvkeep.tiers.remote.names import Shelf
from kvkeep.tiers.remote.search import Search, rounds

SHELF = Shelf("model", bytes(16), bytes(16))
IDS = itertools.count()


def find(posts, keys, start=0, **how):
    search, trips = Search(SHELF, keys, 1, np.arange(len(keys)) >= start, None), 0
    known = set()
    for probes in filter(None, rounds([search], **how)):
        blocks = probes[search] & ~search.asked
        search.asked |= blocks
        trips += blocks.any()
        for key in keys[blocks]:
            for slot in signposts.decode(posts.get(key.tobytes(), b""), known):
                known.add(slot.id)
                search.learn(slot)
    return search, trips


def upload(posts, keys, step, batched):
    search, _ = find(posts, keys, batched=batched, thorough=True)
    lacking = ~search.found
    for run in stretches(lacking):
        for start in run[::step]:
            own = keys[start : min(start + step, run.stop)].tobytes()
            search.learn(Slot(next(IDS), 0, Entry(*[bytes(16)] * 3, start, 1, own)))
    posts |= {
        keys[block].tobytes(): note
        for block, note in signposts.of(search.keys, search.hits, lacking)
    }
    return int(lacking.sum())


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_any_stretch_of_any_tree_is_found_to_the_block(seed, batched):
    dice, posts, chains = random.Random(seed), {}, [b""]
    for _ in range(40):
        stem = dice.choice(chains[-3:])
        stem = stem[: max(len(stem) - 16 * dice.choice([0, 0, 0, 1, 9, 100]), 0)]
        new = dice.choice([1, 3, 16, 16, 200])
        chains.append(stem + dice.randbytes(16 * new))
        assert upload(posts, as_keys(chains[-1]), dice.choice([1, 4, 128]), batched) == new
    for chain in chains[1:]:
        end = dice.choice([len(chain) // 16, dice.randint(1, len(chain) // 16)])
        start, keys = (
            dice.choice([0, dice.randrange(end)]),
            chain[: 16 * end] + dice.randbytes(1600),
        )
        search, trips = find(posts, as_keys(keys), start, batched=batched, thorough=False)
        assert start + leading(search.found[start:]) == end
        assert trips <= (1 if batched else 6)


def test_a_miss_costs_an_object_store_three_requests():
    keys = as_keys(random.Random(0).randbytes(16 * 2048))
    search, trips = find({}, keys, batched=False, thorough=False)
    assert (search.asked.sum(), trips) == (3, 1)


def test_any_bytes_are_a_signpost_that_lists_nothing():
    dice = random.Random(0)
    assert not any(signposts.decode(dice.randbytes(size), set()) for size in range(200))
