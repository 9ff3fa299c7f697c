import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep import Kind
from kvkeep.layout.groups import Group, longest_hit

TOKENS = 48
# Each kind, with the tokens before `n` that computing token `n` reads.
KINDS = {
    Kind.full(): range,
    Kind.window(9): lambda n: range(max(n - 8, 0), n),
    Kind.window(10): lambda n: range(max(n - 9, 0), n),
    Kind.chunked(16): lambda n: range(n // 16 * 16, n),
    Kind.state(): lambda n: range(max(n - 1, 0), n),
}


@st.composite
def stored_groups(draw):
    group = Group(draw(st.sampled_from(list(KINDS))), draw(st.sampled_from([2, 4, 6])), 1, "")
    present = np.ones(TOKENS // group.block_tokens, bool)
    present[draw(st.lists(st.integers(0, len(present) - 1), max_size=4))] = False
    return group, present


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(stored_groups(), min_size=1, max_size=3), st.sampled_from([0, 12, 24]))
def test_a_hit_is_the_longest_that_every_group_can_serve(groups, start):
    def serves(group, present, n):
        reads = KINDS[group.kind](n)
        if n % group.block_tokens:
            return False
        assert set(group.needed(n)) == {token // group.block_tokens for token in reads}
        return all(token < start or present[token // group.block_tokens] for token in reads)

    expected = max(n for n in range(TOKENS + 1) if all(serves(*group, n) for group in groups))
    assert longest_hit(*zip(*groups, strict=True), start) == expected


def test_a_start_inside_a_block_is_refused():
    with pytest.raises(ValueError, match="multiple of 4"):
        longest_hit([Group(Kind.full(), 4, 1, "")], [np.ones(3, bool)], start=2)
