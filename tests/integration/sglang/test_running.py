"""One server, started by `kvkeep run`, through all that can happen to it while it runs."""

import base64
import json
import pickle
import re
from functools import partial

import pytest
import torch
from click.testing import CliRunner

from kvkeep.cli import main
from kvkeep.engines.sglang.launch import EXTRA_CONFIG
from kvkeep.inspection import snapshot_of
from kvkeep.metrics.series import Counter
from tests.engines.transformers.models import byte_tokenizer
from tests.integration.sglang.server import PAGE, RESTORABLE, prompt, save_model, serving


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return save_model(folder, seed=0)


@pytest.fixture(scope="module")
def server(model, store):
    with serving(model, store, "--hicache-storage-backend", "file") as running:
        yield running


def reattach(server, **policies):
    """Also writes everything to disk, and ends the memory tier."""
    server.detach()
    defaults = {
        "hicache_write_policy": "write_through",
        "hicache_storage_prefetch_policy": "wait_complete",
    }
    patient = {"prefetch_timeout_base": 60}  # seconds, for the policy named timeout
    server.attach(EXTRA_CONFIG | patient, **defaults | policies)


def assert_misses_then_hits(server, tokens, **options):
    computed, restored = (server.ask(tokens, **options) for _ in range(2))
    assert (computed.from_storage, restored.from_storage) == (0, RESTORABLE)
    assert restored.agrees_with(computed)
    return computed


def test_a_prompt_hits_after_a_flush_with_the_same_output(server, store):
    assert_misses_then_hits(server, prompt("flush"))
    reattach(server)
    assert list(store.rglob("*.kv"))
    assert not list(store.rglob("*.bin"))


def test_a_prompt_that_diverges_hits_up_to_that_page(server):
    server.ask(prompt("trunk"))
    branch = prompt("trunk")[: 20 * PAGE + 3] + prompt("branch")
    assert server.ask(branch).from_storage == 20 * PAGE


def test_a_read_continues_what_sglang_still_holds(server):
    tokens = prompt("middle")
    computed = server.ask(tokens)
    server.generate(tokens[: 5 * PAGE + 1])
    restored = server.generate(tokens)
    assert restored.from_storage == RESTORABLE - 5 * PAGE
    assert restored.agrees_with(computed)


def test_tenants_do_not_see_each_other(server):
    server.ask(prompt("salt"))
    for salt in ("alice", "bob"):
        assert_misses_then_hits(server, prompt("salt"), cache_salt=salt)


@pytest.mark.parametrize("salt", [None, "alice"])
def test_a_warmed_file_is_pinned_and_hits(server, model, store, tmp_path, salt):
    def kvkeep(command, *options):
        shared = ["--dir", store, "--model", "tiny", "--tokenizer", model, "--json", file]
        words = [command, *shared, *options, *(["--salt", salt] if salt else [])]
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)[0]

    (file := tmp_path / "manual.txt").write_text(text := "Turn it off, and on again." * 19)
    assert kvkeep("warm", "--url", server.url, "--pin")["pinned_tokens"] == 31 * PAGE
    tokens = byte_tokenizer().encode(f"<{text}\n\nWhat now?>")
    assert server.ask(tokens, cache_salt=salt).from_storage == 31 * PAGE
    assert kvkeep("pin")["stored_tokens"] == 31 * PAGE


def test_sglangs_metrics_count_the_transfers(server):
    assert_misses_then_hits(server, prompt("metrics"))
    metrics = server.call("/metrics", method="GET")
    for name in ("backup_pgs", "prefetch_pgs", "backup_bandwidth", "prefetch_bandwidth"):
        assert float(re.search(rf"^sglang:{name}_sum\S* (\S+)", metrics, re.MULTILINE)[1]) > 0


def test_kvkeeps_metrics_count_each_request_once_and_say_why_it_missed(server, store):
    reattach(server)
    before, tokens = snapshot_of(store), prompt("counted")
    branch = tokens[: 20 * PAGE] + prompt("counted branch")
    for asked in (tokens, tokens, branch):
        server.ask(asked)
    server.call("/health_generate", method="GET")
    reattach(server)

    gained = snapshot_of(store).since(before)
    total = partial(gained.total, model="tiny")
    prompts, restored = 2 * len(tokens) + len(branch), RESTORABLE + 20 * PAGE
    assert total(Counter.PREFILLS) == 3
    assert gained.hit_rate("tiny") == restored / prompts
    assert total(Counter.COMPUTED_TOKENS) == 2 * len(tokens)  # the hit's few are not timed
    assert total(Counter.COMPUTE_SECONDS) > 0
    assert total(Counter.MISSES, reason="never_seen") == 1
    assert total(Counter.MISSES, reason="diverged") == 1
    assert gained.accept_rate("tiny") is None


def test_a_damaged_page_ends_the_hit_and_the_next_write_repairs_it(server, store):
    reattach(server)
    before = set(store.rglob("*.kv"))
    computed = server.ask(prompt("damage"))
    server.detach()
    path = max(set(store.rglob("*.kv")) - before, key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    page_bytes = (len(data) - 4096) // (RESTORABLE // PAGE)
    data[4096 + 20 * page_bytes] ^= 1
    path.write_bytes(data)
    server.attach(EXTRA_CONFIG)

    damaged, repaired = (server.ask(prompt("damage")) for _ in range(2))
    assert (damaged.from_storage, repaired.from_storage) == (20 * PAGE, RESTORABLE)
    assert damaged.agrees_with(computed)
    assert repaired.agrees_with(computed)


def test_a_store_full_of_garbage_still_gives_the_right_answer(server, store):
    computed = server.ask(prompt("garbage"))
    server.detach()
    for path in filter(lambda path: path.is_file(), store.rglob("*")):
        path.write_bytes(b"\xff" * (path.stat().st_size // 2))
    server.attach(EXTRA_CONFIG)
    assert assert_misses_then_hits(server, prompt("garbage")).agrees_with(computed)


def test_clear_removes_the_pages_and_nothing_else(server, store):
    (store / "notes.bin").write_text("mine")
    server.ask(prompt("clear"))
    server.call("/hicache/storage-backend/clear")
    assert_misses_then_hits(server, prompt("clear"))
    assert (store / "notes.bin").read_text() == "mine"


@pytest.mark.parametrize("policy", ["write_through_selective", "write_back"])
def test_pages_are_stored_under_each_write_policy(server, policy):
    reattach(server, hicache_write_policy=policy)
    computed = server.generate(prompt(policy))
    server.generate(prompt(policy))  # the selective policy writes what is used again
    for filler in range(20):  # write-back writes what is evicted
        server.generate(prompt(f"{policy} {filler}"))
    restored = server.ask(prompt(policy))
    reattach(server)
    assert restored.from_storage == RESTORABLE
    assert restored.agrees_with(computed)


@pytest.mark.parametrize("policy", ["timeout", "best_effort"])
def test_the_answer_is_right_under_each_prefetch_policy(server, policy):
    reattach(server, hicache_storage_prefetch_policy=policy)
    computed, again = (server.ask(prompt(policy)) for _ in range(2))
    reattach(server)
    assert again.agrees_with(computed)
    assert again.from_storage == RESTORABLE or policy == "best_effort"  # which does not wait


def update_from_tensor(server, seed, **options):
    """Changes one matrix, and names no version."""
    weight = torch.randn(32, 64, generator=torch.Generator().manual_seed(seed))
    named = pickle.dumps([("model.layers.0.self_attn.v_proj.weight", weight)])
    server.call("/begin_weight_update", {})
    body = {"serialized_named_tensors": [base64.b64encode(named).decode()]}
    server.call("/update_weights_from_tensor", body | options)
    server.call("/end_weight_update", {})


def test_an_unversioned_update_from_tensors_misses(server):
    old = server.ask(prompt("tensor"))
    update_from_tensor(server, seed=1)
    assert not assert_misses_then_hits(server, prompt("tensor")).agrees_with(old)


def test_an_update_while_detached_misses(server):
    old = server.ask(prompt("detached"))
    server.detach()
    update_from_tensor(server, seed=2)
    server.attach(EXTRA_CONFIG)
    assert not assert_misses_then_hits(server, prompt("detached")).agrees_with(old)


def test_kv_that_an_update_did_not_flush_is_never_stored(server):
    tokens, longer = prompt("unflushed"), prompt("unflushed") + prompt("more")
    server.generate(tokens)
    update_from_tensor(server, seed=3, flush_cache=False)
    tainted = server.generate(longer)  # SGLang itself reuses the old KV here
    clean = assert_misses_then_hits(server, tokens)
    from_clean_pages = server.ask(longer)
    assert from_clean_pages.from_storage == clean.from_storage + RESTORABLE
    assert not from_clean_pages.agrees_with(tainted)


def test_other_weights_loaded_from_the_same_path_miss(server, model):
    old = server.ask(prompt("disk"))
    save_model(model, seed=4)
    server.call("/update_weights_from_disk", {"model_path": str(model)})
    assert not assert_misses_then_hits(server, prompt("disk")).agrees_with(old)


def test_a_new_weight_version_misses(server):
    server.ask(prompt("version"))
    server.call("/update_weight_version", {"new_version": "2"})
    assert_misses_then_hits(server, prompt("version"))


def test_another_machine_hits_through_a_remote_from_any_page(server, tmp_path):
    def become(machine):
        server.detach()
        remote = f"{(tmp_path / 'shared').as_uri()}?timeout=20s"
        server.attach(EXTRA_CONFIG | {"dir": str(tmp_path / machine), "remote": remote})

    tokens = prompt("remote")
    become("one")
    computed = server.ask(tokens)
    become("other")
    server.generate(tokens[: 5 * PAGE + 1])
    restored = server.generate(tokens)
    reattach(server)
    assert restored.from_storage == RESTORABLE - 5 * PAGE
    assert restored.agrees_with(computed)
