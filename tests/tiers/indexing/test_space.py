import random

from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.tiers.indexing.space import Holes
from tests.engine import BLOCK_BYTES, Engine, prompt


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-8, 20), max_size=60))
def test_places_never_overlap_and_all_come_back(steps):
    holes, taken = Holes(100), []
    for step in steps:
        if step > 0 and (place := holes.take(step)) is not None:
            taken.append((place, step))
        elif taken:
            holes.free(*taken.pop(step % len(taken)))
        used = [byte for place, size in taken for byte in range(place, place + size)]
        free = [byte for start, stop in holes.state for byte in range(start, stop)]
        assert sorted(used + free) == list(range(100))
    for piece in taken:
        holes.free(*piece)
    assert holes.state == [[0, 100]]


def test_uneven_entries_leave_little_of_the_memory_idle(open_store):
    store = open_store(256 * BLOCK_BYTES, 0, policy="lru")
    engine, sizes = Engine(store), random.Random(0)
    for seed in range(60):
        tokens = prompt(seed, blocks := sizes.randint(1, 30))
        assert engine.save(tokens) == engine.load(tokens) == blocks
    ((_, _, used),) = store._runtime().memory.usage()
    assert used >= 246 * BLOCK_BYTES
