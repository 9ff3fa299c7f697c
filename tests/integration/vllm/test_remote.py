"""Remotes and KV events under vLLM."""

import threading
from contextlib import ExitStack

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockStored

import kvkeep
from benchmarks import servers
from kvkeep.tiers.remote.shared_folder import SharedFolder
from tests.integration.vllm import rig
from tests.integration.vllm.models import prompt
from tests.integration.vllm.rig import FULL, STATE, WINDOW
from tests.integration.vllm.serving import ask, own_warm_answer, serve

PROMPT, HIT = prompt(0, 300), 288


@pytest.fixture
def start(llama, tmp_path, monkeypatch):
    """Each engine has a folder of its own."""
    config = rig.configure(llama)
    monkeypatch.setenv("KVKEEP_MEMORY", "32MiB")
    with ExitStack() as stack:

        def start(name, *args, events=None, **options):
            monkeypatch.setenv("KVKEEP_DIR", str(tmp_path / name))
            config.kv_events_config = events
            engine = rig.Engine(config, *args, **options)
            stack.callback(engine.close)
            return engine

        yield start


@pytest.mark.parametrize("layers", [(FULL, FULL), (WINDOW, FULL), (STATE, FULL)])
def test_a_hit_on_another_machine_equals_one_at_home(start, tmp_path, monkeypatch, layers):
    monkeypatch.setenv("KVKEEP_REMOTE", f"{(tmp_path / 'shared').as_uri()}?timeout=20s")
    one = start("one", layers, tp=2)
    assert one.hit(PROMPT) == 0
    at_home = one.hit(PROMPT)
    one.close()
    assert start("other", layers, tp=2).hit(PROMPT) == at_home > 0


def test_the_scheduler_serves_others_while_a_lookup_waits(start, tmp_path, monkeypatch):
    monkeypatch.setenv("KVKEEP_REMOTE", f"{(tmp_path / 'shared').as_uri()}?timeout=60s")
    engine, over, get = start("one"), threading.Event(), SharedFolder.get
    engine.hit(PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    monkeypatch.setattr(SharedFolder, "get", lambda *args: over.wait(60) and get(*args))
    waiting, local = engine.add(prompt(1, 300)), engine.add(PROMPT)
    try:
        servers.wait_for(lambda: engine.step() or local.is_finished(), 20)
        assert not waiting.num_computed_tokens
    finally:
        over.set()
    engine.drain()
    assert waiting.is_finished()


def test_routers_learn_of_stored_and_removed_blocks(start, tmp_path):
    engine = start("one", events=KVEventsConfig(enable_kv_cache_events=True, publisher="null"))
    held = {"GPU": {}, "CPU": {}, "STORAGE": {}}

    def follow(batch):
        for event in batch.events:
            if isinstance(event, BlockStored):
                for number, block in enumerate(event.block_hashes):
                    assert event.medium == "GPU" or block not in held[event.medium]
                    tokens = event.token_ids[number * rig.BLOCK :][: rig.BLOCK]
                    held[event.medium][block] = list(tokens)
            else:
                for block in getattr(event, "block_hashes", ()):
                    del held[event.medium][block]

    def serve_until(condition):
        servers.wait_for(lambda: engine.hit([1, 2], reset=False) or condition())

    engine.scheduler.kv_event_publisher.publish = follow
    engine.hit(PROMPT)
    assert held["CPU"] == held["GPU"]
    engine.hit(PROMPT[:100] + prompt(1, 100), reset=False)
    serve_until(lambda: held["STORAGE"] == held["CPU"] == held["GPU"])
    assert len(held["CPU"]) == HIT // rig.BLOCK + 6
    with kvkeep.Store(tmp_path / "one") as store:
        store.clear()
    serve_until(lambda: not held["CPU"] and not held["STORAGE"])


def test_real_engines_share_a_prefix_and_outlive_valkey(llama, tmp_path):
    with ExitStack() as stack:
        valkey = stack.enter_context(servers.valkey())
        url = valkey.with_options("timeout=5s")
        one, other = engines = [
            serve(llama, tmp_path / name, tmp_path / f"{name}.log", KVKEEP_REMOTE=url)
            for name in ("one", "other")
        ]
        for engine in engines:
            stack.callback(engine.stop)
        for engine in engines:
            engine.wait_until_ready()
        right = own_warm_answer(one, prompt(1))
        servers.wait_for(lambda: servers.cli(*valkey.ports, "keys", "*.post").strip())
        shared = ask(other, prompt(1))
        assert shared.cached == right.cached
        assert shared.agrees_with(right)
        for seed, harm in ((2, servers.Process.pause), (3, servers.Process.kill)):
            valkey.each(harm)
            assert ask(one, prompt(seed)).agrees_with(ask(other, prompt(seed)))
