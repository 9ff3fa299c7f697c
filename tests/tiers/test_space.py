from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.tiers.space import Holes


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
