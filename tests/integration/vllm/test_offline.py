"""The `LLM` class, all in one process, with the models and features that need their own engine."""

from contextlib import contextmanager

import pytest
from PIL import Image
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

from tests.integration.vllm import models
from tests.integration.vllm.models import prompt
from tests.integration.vllm.rig import CONNECTOR
from tests.integration.vllm.serving import Answer


@pytest.fixture(autouse=True)
def _one_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("KVKEEP_MEMORY", "256MiB")


@contextmanager
def engine(model, connector=CONNECTOR, **options):
    defaults = {"dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 2048}
    llm = LLM(
        str(model),
        kv_transfer_config=KVTransferConfig(**connector),
        kv_cache_memory_bytes=64 << 20,
        enforce_eager=True,
        **defaults | options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def ask(llm, tokens, count=8, *, reset=True, **options):
    assert not reset or llm.reset_prefix_cache()
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    inputs = tokens if isinstance(tokens, dict) else {"prompt_token_ids": tokens}
    (result,) = llm.generate(inputs, sampling, use_tqdm=False, **options)
    output = result.outputs[0]
    logprobs = [
        step[id_].logprob for id_, step in zip(output.token_ids, output.logprobs, strict=True)
    ]
    return Answer(result.num_cached_tokens, list(output.token_ids), logprobs)


def own_warm_answer(llm, tokens, **options):
    cold, warm = ask(llm, tokens, **options), ask(llm, tokens, reset=False, **options)
    assert cold.cached == 0 < warm.cached
    return warm


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(models.llama, "float32"), (models.windowed, "float32"), (models.recurrent, "bfloat16")],
)
def test_a_second_engine_hits(make, dtype, tmp_path):
    model = make(tmp_path / "model")
    with engine(model, dtype=dtype) as llm:
        warm = own_warm_answer(llm, prompt(0, 900))
        assert ask(llm, prompt(0, 900)) == warm
    with engine(model, dtype=dtype) as llm:
        assert ask(llm, prompt(0, 900)) == warm


def test_tokens_from_ngram_speculation_are_saved_as_accepted(llama):
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    with engine(llama, speculative_config=drafting | {"prompt_lookup_min": 1}) as llm:
        history = prompt(0, 500)
        history += ask(llm, history, 150).tokens
        warm = ask(llm, history, reset=False)
        assert warm.cached == 640
        assert ask(llm, history) == warm
    with engine(llama) as llm:
        plain = ask(llm, history)
        assert plain.cached == 640
        assert plain.agrees_with(warm)


def test_an_eagle_drafts_kv_is_keyed_by_the_next_token_and_the_draft(llama, tmp_path):
    def drafting(seed):
        draft = models.eagle(tmp_path / "draft", seed)
        return {"method": "eagle", "model": str(draft), "num_speculative_tokens": 2}

    tokens = prompt(0)
    with engine(llama, speculative_config=drafting(0)) as llm:
        cold, warm = ask(llm, tokens), ask(llm, tokens)
        assert (cold.cached, warm.cached) == (0, 512)
        assert warm.agrees_with(cold)
        assert ask(llm, tokens[:512] + prompt(1, 50)).cached == 384
    with engine(llama, speculative_config=drafting(1)) as llm:
        assert ask(llm, tokens).cached == 0


def test_the_same_placeholders_with_another_image_miss(tmp_path):
    def showing(colour):
        image = Image.new("RGB", (32, 32), colour)
        return {"prompt_token_ids": prompt(0), "multi_modal_data": {"image": image}}

    model = models.sighted(tmp_path / "model")
    with engine(model, skip_tokenizer_init=False) as llm:
        warm = own_warm_answer(llm, showing("red"))
        assert ask(llm, showing("blue")).cached == 0
    with engine(model, skip_tokenizer_init=False) as llm:
        assert ask(llm, showing("red")) == warm


def test_an_adapter_hits_before_vllm_has_loaded_it(llama, tmp_path):
    lora = LoRARequest("adapter", 1, str(models.adapter(tmp_path / "adapter", 0)))
    with engine(llama, enable_lora=True, max_lora_rank=8) as llm:
        warm = own_warm_answer(llm, prompt(0), lora_request=lora)
    with engine(llama, enable_lora=True, max_lora_rank=8) as llm:
        assert ask(llm, prompt(0), lora_request=lora) == warm


def test_a_write_by_the_users_code_on_a_worker_is_seen_without_a_reset(llama):
    def write(model):
        model.model.embed_tokens.weight.data[prompt(0)[0], 5] += 1

    with engine(llama, enable_prefix_caching=False) as llm:
        assert ask(llm, prompt(0)).cached == 0
        llm.apply_model(lambda model: None)
        assert ask(llm, prompt(0), reset=False).cached == 512
        llm.apply_model(write)
        assert [ask(llm, prompt(0), reset=False).cached for _ in range(2)] == [0, 512]


def test_beside_another_connector(llama, tmp_path):
    ours = {name: value for name, value in CONNECTOR.items() if name != "kv_load_failure_policy"}
    other = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "other")},
    }
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": [ours, other]},
    }
    with engine(llama, both) as llm:
        warm = own_warm_answer(llm, prompt(0))
    assert list((tmp_path / "other").iterdir())
    with engine(llama) as llm:
        assert ask(llm, prompt(0)) == warm
    with engine(llama, both) as llm:
        assert ask(llm, prompt(0)[:300]).cached == 256  # the other matches only whole prompts
