"""`kvkeep run vllm serve`, with one server that all the tests share."""

import base64
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integration.vllm import models
from tests.integration.vllm.models import prompt
from tests.integration.vllm.serving import BLOCK, ask, ask_after_reset, own_warm_answer, serve


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(llama, store, tmp_path_factory):
    options = "--enable-lora --max-lora-rank 8 --enable-prompt-embeds --max-num-batched-tokens 256"
    log = tmp_path_factory.mktemp("log") / "vllm.log"
    # The memory tier holds a few prompts, so that most of a larger load has to come from disk.
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "KVKEEP_MEMORY": "16MiB"}
    with serve(llama, store, log, *options.split(), **variables) as server:
        yield server


def test_the_log_says_where_the_cache_is(server, store):
    assert f"kvkeep: {store} (memory 16 MiB" in server.log.read_text()


@pytest.mark.parametrize("tokens", [129, 511, 1000])
def test_hits_after_a_reset_equal_vllms_own(server, tokens):
    warm = own_warm_answer(server, prompt(tokens, tokens))
    assert warm.cached == (tokens - 1) // BLOCK * BLOCK
    assert ask_after_reset(server, prompt(tokens, tokens)) == warm


def test_a_prompt_of_whole_blocks_hits_all_but_its_last_token(server):
    warm = own_warm_answer(server, prompt("whole", 512))
    answer = ask_after_reset(server, prompt("whole", 512))
    assert (warm.cached, answer.cached) == (384, 511)
    assert answer.agrees_with(warm)


def test_the_next_turn_hits_the_generated_tokens(server):
    history = prompt("chat", 100)
    history += ask(server, history, 300).tokens + prompt("question", 20)
    warm = ask(server, history)
    assert warm.cached == 384
    assert ask_after_reset(server, history) == warm


def test_no_hit_across_salts(server):
    warm = own_warm_answer(server, prompt("salt"), cache_salt="alice")
    assert ask_after_reset(server, prompt("salt"), cache_salt="bob").cached == 0
    assert ask_after_reset(server, prompt("salt")).cached == 0
    assert ask_after_reset(server, prompt("salt"), cache_salt="alice") == warm


def test_prompt_embeddings_hit_by_content(server):
    def encoded(tensor):
        torch.save(tensor, data := io.BytesIO())
        return base64.b64encode(data.getvalue()).decode()

    embeddings = torch.randn(600, 128, generator=torch.manual_seed(0))
    warm = own_warm_answer(server, None, prompt_embeds=encoded(embeddings))
    assert ask_after_reset(server, None, prompt_embeds=encoded(embeddings)) == warm
    embeddings[300, 0] += 1
    assert ask_after_reset(server, None, prompt_embeds=encoded(embeddings)).cached == 256


def load_adapter(server, name, folder, **options):
    server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder), **options)


def test_adapters_hit_by_content_not_by_name(server, tmp_path):
    tokens = prompt("adapters")
    for name, seed in (("first", 1), ("second", 2), ("copy", 1)):
        load_adapter(server, name, models.adapter(tmp_path / name, seed))
    base = own_warm_answer(server, tokens)
    first = own_warm_answer(server, tokens, model="first")
    second = own_warm_answer(server, tokens, model="second")
    assert base != first != second
    assert ask_after_reset(server, tokens, model="copy") == first
    assert ask_after_reset(server, tokens, model="second") == second


@pytest.mark.parametrize("in_place", [False, True])
def test_new_adapter_weights_under_the_old_name_and_path_miss(server, tmp_path, in_place):
    name, tokens = f"reused-{in_place}", prompt(f"reused-{in_place}")
    load_adapter(server, name, models.adapter(tmp_path, 3))
    old = own_warm_answer(server, tokens, model=name)

    # The files change, but vLLM goes on with the weights that it has loaded.
    models.adapter(tmp_path, 4)
    assert ask_after_reset(server, tokens, model=name).agrees_with(old)

    if not in_place:
        server.post("/v1/unload_lora_adapter", lora_name=name)
    load_adapter(server, name, tmp_path, load_inplace=in_place)
    ask(server, tokens, model=name)  # vLLM's own cache still answers with the old weights' KV
    assert server.reset()
    new = own_warm_answer(server, tokens, model=name)
    assert not new.agrees_with(old)
    assert ask_after_reset(server, tokens, model=name) == new


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100_000])


def damage_files(store):
    harms = [models.spoil, cut_short, lambda path: path.unlink()]
    for number, path in enumerate(sorted(store.rglob("*.kv"))[::4]):
        harms[number % 3](path)


def damage_ledger(store):
    next(store.rglob("ledger.db")).write_bytes(b"not a database" * 1000)


def delete_store(store):
    shutil.rmtree(store, ignore_errors=True)


@pytest.mark.parametrize("harm", [damage_files, damage_ledger, delete_store])
def test_32_concurrent_requests_get_right_answers_from_a_harmed_store(server, store, harm):
    prompts = [prompt(f"{harm.__name__} {number}", 300 + 10 * number) for number in range(32)]

    def ask_all(meanwhile=lambda: None):
        assert server.reset()
        with ThreadPoolExecutor(32) as pool:
            answers = [pool.submit(ask, server, tokens) for tokens in prompts]
            answers[0].result()
            meanwhile()
            return [answer.result() for answer in answers]

    cold = ask_all()
    assert not any(answer.cached for answer in cold)

    def hits(answers):
        assert all(answer.agrees_with(right) for answer, right in zip(answers, cold, strict=True))
        return [answer.cached for answer in answers]

    hits(ask_all(lambda: harm(store)))
    hits(ask_all())
    # Memory hides the harm to a few prompts, each of which is recomputed only once it is evicted.
    whole = [(len(tokens) - 1) // BLOCK * BLOCK for tokens in prompts]
    assert whole in (hits(ask_all()) for _ in range(8))
