from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kvkeep.arrays import leading
from kvkeep.engines.vllm import content
from kvkeep.engines.vllm.keys import Hashing, RequestKeys
from kvkeep.identity.chain import Chain

TOKENS = list(range(70))
CAT, DOG = torch.zeros(3, 4, dtype=torch.bfloat16), torch.ones(3, 4, dtype=torch.bfloat16)


def keys(tokens=TOKENS, lookahead=0, adapter_settings=None, read=True, **fields):
    defaults = {
        "all_token_ids": tokens,
        "num_tokens": len(tokens),
        "mm_features": [],
        "resumable": False,
        **dict.fromkeys(["cache_salt", "lora_request", "prompt_embeds", "prompt_is_token_ids"]),
        "pooling_params": None,
    }
    request = SimpleNamespace(**defaults | fields)
    reading = Future() if content.has_content(request) else None
    if reading and read:
        reading.set_result(content.content_of(request, 16, memo_dir=None))
    return RequestKeys(request, Hashing(16, lookahead, adapter_settings), reading)


def shared(one, other):
    """The tokens of one request that would hit the other's."""
    first, second = (request.chain(1000, None).hashes for request in (one, other))
    count = min(len(first), len(second))
    return 16 * leading((first[:count] == second[:count]).all(axis=1))


def image(pixels, offset=40, length=10, is_embed=None, kind="image", name="photo", **options):
    """Under one identifier, as when a client reuses a name."""
    data = None if pixels is None else SimpleNamespace(get_data=lambda: {"pixel_values": pixels})
    place = SimpleNamespace(offset=offset, length=length, is_embed=is_embed)
    feature = SimpleNamespace(modality=kind, identifier=name, data=data, mm_position=place)
    return keys(mm_features=[feature], **options)


def lora(name, digest, fused=False, **options):
    request = SimpleNamespace(
        lora_int_id=1, lora_name=name, path=name, load_inplace=False, is_3d_lora_weight=fused
    )
    with patch.object(content, "checkpoint_digest", return_value=digest):
        return keys(lora_request=request, **options)


def test_a_plain_request_has_the_chain_that_commands_look_for():
    assert (keys().chain(70, None).hashes == Chain.from_tokens(TOKENS, 16).hashes).all()


def test_salts_part_requests_from_the_first_token():
    assert shared(keys(cache_salt="a"), keys(cache_salt="a")) == 64
    assert shared(keys(cache_salt="a"), keys(cache_salt="b")) == 0
    assert shared(keys(cache_salt="a"), keys()) == 0


def test_an_image_counts_from_its_block_on():
    assert shared(image(CAT), image(CAT)) == 64
    others = [
        *map(image, (DOG, CAT.view(4, 3), CAT.view(torch.float16))),
        *(image(CAT, offset=41), image(CAT, length=9), image(CAT, is_embed=torch.arange(10) > 0)),
        *(image(CAT, kind="video"), image(CAT, name="another"), keys()),
    ]
    assert [shared(image(CAT), other) for other in others] == [32] * len(others)


def test_an_image_whose_pixels_were_not_sent_is_not_cached():
    assert shared(image(None), image(None)) == 32


def test_adapters_count_by_content():
    assert shared(lora("one", "x"), lora("other", "x")) == 64
    assert shared(lora("one", "x"), lora("one", "y")) == 0
    assert shared(lora("one", "x"), keys()) == 0


def test_how_an_adapter_is_applied_counts():
    assert shared(lora("a", "content"), lora("a", "content", fused=True)) == 0
    assert shared(lora("a", "content"), lora("a", "content", adapter_settings="float32")) == 0


def test_an_adapter_of_unknown_content_is_not_cached():
    assert not lora("one", None).chain(1000, None)


def test_a_request_has_no_keys_until_its_content_is_read():
    for request in (lora("one", "x", read=False), image(CAT, read=False)):
        assert not request.ready
        assert not request.chain(1000, None)


def test_prompt_embeddings_count_by_content():
    embeddings = torch.ones(70, 4, dtype=torch.bfloat16)
    other = embeddings.index_fill(0, torch.tensor([35]), 2)
    request = keys(prompt_embeds=embeddings)
    assert shared(request, keys(prompt_embeds=embeddings.clone())) == 64
    assert shared(request, keys(prompt_embeds=other)) == 32
    assert shared(request, keys(prompt_embeds=embeddings.view(torch.float16))) == 0
    assert shared(request, keys(prompt_embeds=embeddings, prompt_is_token_ids=[True] * 70)) == 0


@pytest.mark.parametrize(
    ("lookahead", "differs_at", "hit"), [(1, 32, 16), (1, 33, 32), (3, 34, 16)]
)
def test_a_drafts_block_depends_on_the_tokens_after_it(lookahead, differs_at, hit):
    other = TOKENS[:differs_at] + [999] * 30
    assert shared(keys(lookahead=lookahead), keys(other, lookahead)) == hit


def test_a_drafts_block_has_no_key_until_those_tokens_exist():
    assert keys(TOKENS[:64], lookahead=1).chain(1000, None).tokens == 48
    assert shared(keys(TOKENS[:65], lookahead=1), keys(lookahead=1)) == 64


def test_a_drafts_block_depends_on_an_image_right_after_it():
    assert shared(image(CAT, 32, lookahead=1), image(DOG, 32, lookahead=1)) == 16
    assert shared(image(CAT, 49, lookahead=1), image(DOG, 49, lookahead=1)) == 48


def test_updated_weights_have_other_keys():
    request = keys()
    assert not (request.chain(64, None).hashes == request.chain(64, "new").hashes).any()


def test_a_pooling_request_with_token_types_is_not_cached():
    types = SimpleNamespace(extra_kwargs={"compressed_token_type_ids": 5})
    assert keys(pooling_params=types).known_tokens == 0
    assert keys(pooling_params=SimpleNamespace(extra_kwargs=None)).known_tokens == 70


def test_a_streaming_session_is_not_cached():
    assert not keys(resumable=True).chain(1000, None)
