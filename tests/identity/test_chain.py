import numpy as np
import pytest
import torch

from kvkeep.identity.chain import MAX_TOKENS, Chain

TOKENS = list(range(100, 140))


def shared_blocks(a, b):
    return (a.hashes == b.hashes).all(axis=1).tolist()


@pytest.mark.parametrize(
    "form",
    [tuple, np.array, torch.tensor, lambda t: np.array(t, ">i2"), lambda t: torch.tensor([t])],
)
def test_every_form_of_tokens_gives_one_chain(form):
    assert all(shared_blocks(Chain.from_tokens(form(TOKENS), 4), Chain.from_tokens(TOKENS, 4)))


def test_only_whole_blocks_count():
    assert [len(Chain.from_tokens(TOKENS[:n], 4)) for n in (0, 3, 4, 11)] == [0, 0, 1, 2]


def test_a_changed_token_changes_its_block_and_all_after():
    other = Chain.from_tokens([*TOKENS[:9], 7, *TOKENS[10:]], 4)
    assert shared_blocks(Chain.from_tokens(TOKENS, 4), other) == [True] * 2 + [False] * 8


def test_a_mark_changes_its_block_and_all_after():
    marks = ([], [(9, "cat")], [(9, "dog")], [(10, "cat")])
    first, *others = (Chain.from_tokens(TOKENS, 4, marks=own) for own in marks)
    for a, b in zip([first, *others], others, strict=False):
        assert shared_blocks(a, b) == [True] * 2 + [False] * 8


def test_a_prefix_has_the_same_hashes_whatever_marks_follow():
    marks = [(0, "a"), (9, "b"), (17, "c"), (30, "d")]
    short, long = (Chain.from_tokens(TOKENS[:n], 4, marks=marks) for n in (18, 40))
    assert all(shared_blocks(short, long.head(18)))


def test_salts_and_contexts_never_meet():
    options = [{}, *({k: v} for k in ("salt", "context") for v in ("", "a", b"a", "61"))]
    firsts = {Chain.from_tokens(TOKENS, 4, **own).hashes[0].tobytes() for own in options}
    assert len(firsts) == len(options)


def test_larger_blocks_take_the_hash_at_their_end():
    chain = Chain.from_tokens(TOKENS, 4)
    assert np.array_equal(chain.keys(b"n" * 16, 12), chain.keys(b"n" * 16, 4)[2::3])


@pytest.mark.parametrize(
    "tokens", [[-1], [2**32], [1.5], [[1, 2]], np.array([-1]), np.ones(4), torch.ones(2, 4).int()]
)
def test_impossible_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="tokens must be one sequence of integers"):
        Chain.from_tokens(tokens, 1)


def test_the_impossible_token_is_named():
    with pytest.raises(ValueError, match=r"but token 2 is 4294967296$"):
        Chain.from_tokens([0, 2**32 - 1, 2**32], 1)


def test_text_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="tokenize"):
        Chain.from_tokens("some text", 1)


def test_a_prompt_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="past the limit"):
        Chain.from_tokens(range(MAX_TOKENS + 1), 16)


def test_a_marks_place_within_its_block_counts():
    first, second = (Chain.from_tokens(range(4), 4, marks=[(at, "image")]) for at in (1, 2))
    assert first.hashes.tolist() != second.hashes.tolist()


def test_chains_of_other_block_sizes_share_no_hash():
    small, large = (Chain.from_tokens(range(8), size) for size in (4, 8))
    assert small.hashes[-1].tolist() != large.hashes[-1].tolist()
