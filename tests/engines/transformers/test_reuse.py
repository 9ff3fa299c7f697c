"""Unchanged calls hit, and give what Transformers gives."""

import copy
from unittest.mock import Mock

import pytest
import torch
from transformers.generation.utils import DeferredStopCheck

import kvkeep
from tests.engines.transformers.models import (
    WITH_LOGITS,
    assert_same,
    join,
    left_padded,
    own_cache,
    plain,
    text,
    tiny,
)

ATTENTION = ["llama", "gpt2", "deepseek_v3", "gemma3_text", "gemma4_text", "mistral"]
RECURRENT = ["qwen3_5_text", "lfm2", "falcon_h1", "bamba", "mamba2", "nemotron_h"]
DOCUMENT = text(300)
FIRST, SECOND = (join(DOCUMENT, text(30, seed)) for seed in (1, 2))


@pytest.mark.parametrize("kind", ATTENTION + RECURRENT)
def test_a_second_question_about_one_document_hits(kind, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    for prompt, cached in [(FIRST, 0), (SECOND, 256 if kind in RECURRENT else 288)]:
        assert_same(model.generate(prompt, **WITH_LOGITS), plain(model, prompt, **WITH_LOGITS))
        assert handle.last == kvkeep.engines.transformers.Reuse(330, cached)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text", "falcon_h1"])
def test_output_from_disk_equals_that_from_transformers_own_cache_bit_for_bit(
    kind, dtype, tmp_path
):
    stored, prompt = DOCUMENT[:, :64], DOCUMENT[:, :75]
    for tokens in (stored, prompt):
        model = tiny(kind).to(dtype)
        with kvkeep.Store(dir=tmp_path, memory=0, disk="64MiB") as store:
            handle = kvkeep.attach(model, store)
            options = WITH_LOGITS if tokens is prompt else {"max_new_tokens": 1}
            actual = model.generate(tokens, **options)
    assert handle.last.cached_tokens == 64
    cache = own_cache(model, stored, *((48, 64) if kind in RECURRENT else (64,)))
    expected = plain(model, prompt, past_key_values=cache, **WITH_LOGITS)
    assert_same(actual, expected, atol=0)
    for ours, theirs in zip(actual.past_key_values.layers, cache.layers, strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        for name, value in vars(ours).items():  # its counters too
            if isinstance(value, torch.Tensor | dict | int):
                torch.testing.assert_close(value, getattr(theirs, name), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize(("generated", "cached"), [(156, 176), (157, 192)])
def test_the_next_turn_hits_on_all_but_the_last_generated_token(kind, generated, cached, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    turn = model.generate(text(36), max_new_tokens=generated, suppress_tokens=[0])
    prompt = join(turn, text(9, seed=3))
    assert_same(model.generate(prompt, **WITH_LOGITS), plain(model, prompt, **WITH_LOGITS))
    assert handle.last.cached_tokens == cached


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize(("length", "cached"), [(1, 0), (15, 0), (16, 15), (17, 16), (96, 95)])
def test_a_repeated_prompt_computes_at_least_its_last_token(kind, length, cached, store):
    model, prompt = tiny(kind), text(length)
    handle = kvkeep.attach(model, store)
    model.generate(prompt, max_new_tokens=1)
    assert_same(model.generate(prompt, **WITH_LOGITS), plain(model, prompt, **WITH_LOGITS))
    assert handle.last.cached_tokens == cached


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"guidance_scale": 1.5},
    ],
    ids=["sampling", "beams", "guidance"],
)
def test_other_ways_of_decoding_hit_and_save_their_answers(kind, options, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    options = options | {"max_new_tokens": 60, "suppress_tokens": [0]}
    for prompt in (FIRST, SECOND):
        torch.manual_seed(1)
        answers = model.generate(prompt, **options)
        torch.manual_seed(1)
        assert torch.equal(answers, plain(model, prompt, **options))
    assert handle.last.cached_tokens >= 256
    for answer in answers:
        prompt = join(answer[None], text(9))
        assert_same(model.generate(prompt, **WITH_LOGITS), plain(model, prompt, **WITH_LOGITS))
        assert handle.last.cached_tokens >= (320 if "num_beams" in options else 384)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "mistral"])
def test_padded_batches_share_kv_with_single_prompts(kind, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    other, short = text(123, seed=5), text(7, seed=6)
    model.generate(**left_padded(FIRST, other), max_new_tokens=1)

    batch = left_padded(join(other, text(5)), SECOND, short)
    assert_same(model.generate(**batch, **WITH_LOGITS), plain(model, **batch, **WITH_LOGITS))
    assert handle.last.prompt_tokens == 128 + 330 + 7
    assert handle.last.cached_tokens == 288 + (288 - 202)

    assert_same(model.generate(other, **WITH_LOGITS), plain(model, other, **WITH_LOGITS))
    assert handle.last.cached_tokens == 112


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_assisted_generation_hits_and_keeps_only_accepted_tokens(kind, drafter, store):
    model, draft = tiny(kind), tiny(kind, seed=1)
    options = {"assistant_model": draft} if drafter == "model" else {"prompt_lookup_num_tokens": 5}
    handle, draft_handle = kvkeep.attach(model, store), kvkeep.attach(draft, store)
    for prompt in (FIRST, SECOND):
        answer = model.generate(prompt, max_new_tokens=40, **options)
        assert torch.equal(answer, plain(model, prompt, max_new_tokens=40))
    assert handle.last.cached_tokens == 288
    if drafter == "model":
        assert draft_handle.last.cached_tokens == 288
        draft.generate(answer, max_new_tokens=1)
        assert draft_handle.last.cached_tokens == 320

    prompt = join(answer, text(9))
    assert_same(model.generate(prompt, **WITH_LOGITS), plain(model, prompt, **WITH_LOGITS))
    assert handle.last.cached_tokens == 368


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_returned_cache_is_the_users_to_copy_continue_and_overwrite(kind, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    model.generate(DOCUMENT, max_new_tokens=1)
    output = model.generate(FIRST, **WITH_LOGITS)
    assert handle.last.cached_tokens == 288
    longer = join(output.sequences, text(9))
    continued = model.generate(
        longer, past_key_values=copy.deepcopy(output.past_key_values), **WITH_LOGITS
    )
    assert_same(continued, plain(model, longer, **WITH_LOGITS))

    for layer in output.past_key_values.layers:
        for tensor in (
            (layer.keys, layer.values)
            if hasattr(layer, "keys")
            else layer.recurrent_states.values()
        ):
            tensor.fill_(torch.nan)
    assert_same(model.generate(FIRST, **WITH_LOGITS), plain(model, FIRST, **WITH_LOGITS))
    assert handle.last.cached_tokens == 320


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("returns_cache", [False, True])
def test_a_pass_beyond_the_answers_end_is_not_saved(kind, returns_cache, store, monkeypatch):
    """On MPS, Transformers learns a step late that the answer has ended."""
    model = tiny(kind)
    answer = plain(model, FIRST, max_new_tokens=30, suppress_tokens=[0])[:, :-1]
    ends = [lambda tokens, _, **__: torch.tensor([tokens.shape[1] >= answer.shape[1]])]
    handle = kvkeep.attach(model, store)
    with monkeypatch.context() as patch:
        patch.setattr(DeferredStopCheck, "is_supported", lambda *_, **__: True)
        patch.setattr(torch, "Event", Mock())
        options = {"return_dict_in_generate": returns_cache, "suppress_tokens": [0]}
        model.generate(FIRST, max_new_tokens=60, stopping_criteria=ends, **options)
    prompt = join(answer, text(20))
    assert_same(model.generate(prompt, **WITH_LOGITS), plain(model, prompt, **WITH_LOGITS))
    assert handle.last.cached_tokens == 352


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_damaged_files_cost_only_a_recompute(kind, tmp_path):
    model = tiny(kind)
    with kvkeep.Store(dir=tmp_path, memory=0, disk="1MiB") as store:
        handle = kvkeep.attach(model, store)
        model.generate(FIRST, max_new_tokens=1)
        store.flush()
        entries = list(tmp_path.rglob("*.kv"))
        assert entries
        for path in entries:
            data = bytearray(path.read_bytes())
            data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)
            path.write_bytes(data)
        assert_same(model.generate(FIRST, **WITH_LOGITS), plain(model, FIRST, **WITH_LOGITS))
        assert handle.last.cached_tokens < 320
