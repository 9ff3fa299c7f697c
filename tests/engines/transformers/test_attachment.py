"""An attached model stays an ordinary model."""

import copy
import gc
import io
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, TextIteratorStreamer, pipeline

import kvkeep
from tests.engines.transformers.models import (
    WITH_LOGITS,
    assert_same,
    byte_tokenizer,
    join,
    plain,
    text,
    tiny,
)

PROMPT = text(70)


def test_the_default_store_is_found_again_by_the_next_attachment():
    for expected in (0, 64):
        model = tiny()
        with kvkeep.attach(model) as handle:
            model.generate(PROMPT, max_new_tokens=1)
        assert handle.last.cached_tokens == expected
        assert "generate" not in vars(model)


def test_attaching_again_replaces_the_attachment(store):
    model = tiny()
    first, second = kvkeep.attach(model, store), kvkeep.attach(model, store)
    first.detach()
    model.generate(PROMPT, max_new_tokens=1)
    assert (first.last, second.last.prompt_tokens) == (None, 70)
    second.detach()
    assert "generate" not in vars(model)
    assert not model._forward_pre_hooks


def test_attachments_share_a_default_store_that_outlives_them():
    model = tiny()
    first = kvkeep.attach(model)
    second = kvkeep.attach(model, first.store)
    model.generate(PROMPT, max_new_tokens=1)
    assert second.last.reason is None
    assert kvkeep.attach(tiny()).store is first.store
    first.store.close()
    with kvkeep.attach(model).store as reopened:
        assert not reopened.closed


def test_a_forked_child_does_not_wait_for_its_parents_saves(store):
    model, forked = tiny(), threading.Event()
    kvkeep.attach(model, store)
    store._runtime().saver.submit(forked.wait)  # keeps the call's save pending
    child = multiprocessing.get_context("fork").Process(
        target=model.generate, args=(PROMPT,), kwargs={"max_new_tokens": 1}, daemon=True
    )
    try:
        model.generate(PROMPT, max_new_tokens=1)
        child.start()
    finally:
        forked.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_pipelines_hit(store):
    model = tiny()
    handle = kvkeep.attach(model, store)
    ask = pipeline("text-generation", model, tokenizer=byte_tokenizer(), device="cpu")
    chat = [{"role": "user", "content": "A question that fills several blocks. " * 3}]
    answers = [ask(chat, max_new_tokens=8, do_sample=False) for _ in range(2)]
    assert handle.last.cached_tokens >= 112
    handle.detach()
    assert answers == [ask(chat, max_new_tokens=8, do_sample=False)] * 2


def test_a_streamer_gets_the_whole_prompt_and_answer(store):
    model, tokenizer = tiny(), byte_tokenizer()
    handle = kvkeep.attach(model, store)
    expected = tokenizer.decode(model.generate(PROMPT, max_new_tokens=8)[0])
    streamer = TextIteratorStreamer(tokenizer, timeout=30)
    with ThreadPoolExecutor() as pool:
        pool.submit(model.generate, PROMPT, GenerationConfig(max_new_tokens=8), streamer=streamer)
        assert "".join(streamer) == expected
    assert handle.last.cached_tokens == 64


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_threads_share_a_model(kind, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    prompts = [join(text(70, seed % 2), text(30, seed + 2)) for seed in range(6)] * 2
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda prompt: model.generate(prompt, **WITH_LOGITS), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_same(output, plain(model, prompt, **WITH_LOGITS))
    assert handle.last.cached_tokens >= 64


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("passes", range(4))
def test_an_interrupt_inside_a_pass_saves_only_what_every_layer_computed(kind, passes, store):
    model = tiny(kind)
    handle = kvkeep.attach(model, store)
    countdown = iter(range(passes, -1, -1))

    def interrupt(*_):
        if not next(countdown):
            raise KeyboardInterrupt

    interrupt.__module__ = "kvkeep.tests"  # or the hook would keep the call uncached
    with (
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model.generate(PROMPT, max_new_tokens=8)
    assert_same(model.generate(PROMPT, **WITH_LOGITS), plain(model, PROMPT, **WITH_LOGITS))
    assert handle.last.cached_tokens == (64 if passes else 0)


def test_copies_pickles_and_checkpoints_are_plain_models(store, tmp_path):
    model = tiny()
    handle = kvkeep.attach(model, store)
    file = io.BytesIO()
    torch.save(model, file)
    assert b"kvkeep" not in file.getvalue()
    file.seek(0)
    model.save_pretrained(tmp_path / "model")
    expected = plain(model, PROMPT, **WITH_LOGITS)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False), loaded):
        assert other.generate.__self__ is other
        assert_same(other.generate(PROMPT, **WITH_LOGITS), expected)
    assert handle.last is None


def test_inference_mode_hits(store):
    with torch.inference_mode():
        model = tiny("gemma3_text")
        handle = kvkeep.attach(model, store)
        first, second = (model.generate(PROMPT, **WITH_LOGITS) for _ in range(2))
    assert_same(second, first)
    assert handle.last.cached_tokens == 64


def test_a_finished_call_keeps_no_kv_alive(store):
    model = tiny("gemma3_text")
    kvkeep.attach(model, store)
    gc.disable()
    try:
        for _ in range(2):
            cache = weakref.ref(model.generate(PROMPT, **WITH_LOGITS).past_key_values)
            assert cache() is None
    finally:
        gc.enable()


def test_a_closed_store_leaves_the_model_working(store):
    model = tiny()
    handle = kvkeep.attach(model, store)
    store.close()
    assert_same(model.generate(PROMPT, **WITH_LOGITS), plain(model, PROMPT, **WITH_LOGITS), 0)
    assert handle.last.reason == "the store is closed"


def test_the_switch_turns_everything_off(monkeypatch, tmp_path):
    monkeypatch.setenv("KVKEEP_DISABLE", "1")
    model = tiny()
    with kvkeep.attach(model) as handle:
        model.generate(PROMPT, max_new_tokens=1)
    assert "turned off" in handle.last.reason
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", ["org/name", torch.nn.Linear(1, 1)])
def test_what_cannot_generate_is_refused(model):
    with pytest.raises(TypeError, match="cannot generate"):
        kvkeep.attach(model)
