"""The connector under vLLM's real scheduler. Each step of the rig checks the KV that it reads."""

import os
import random
import shutil
import threading
import time
from contextlib import ExitStack
from typing import ClassVar

import pytest
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

from kvkeep.cache.cache import Cache
from kvkeep.cache.job import Lane
from tests.engines import scenarios
from tests.integration.vllm import rig
from tests.integration.vllm.models import prompt, spoil
from tests.integration.vllm.rig import CHUNKED, FULL, MLA, STATE, WINDOW

PROMPT, HIT = prompt(0, 300), 288
ARCHITECTURES = {
    "full": (FULL, FULL),
    "mla": (MLA, MLA),
    "window": (WINDOW, WINDOW),
    "window+full": (WINDOW, FULL),
    "chunked+full": (CHUNKED, FULL),
    "state+full": (STATE, FULL),
    "three kinds": (WINDOW, STATE, FULL, FULL),
}
architectures = pytest.mark.parametrize("layers", ARCHITECTURES.values(), ids=list(ARCHITECTURES))
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


@pytest.fixture(scope="module")
def config(llama):
    return rig.configure(llama)


@pytest.fixture
def start(config, monkeypatch):
    monkeypatch.setenv("KVKEEP_MEMORY", os.environ.get("KVKEEP_MEMORY", "32MiB"))
    with ExitStack() as stack:

        def start(*args, config=config, **options):
            engine = rig.Engine(config, *args, **options)
            stack.callback(engine.close)
            return engine

        yield start


@pytest.fixture
def gate(monkeypatch):
    """Copies wait while it is clear."""
    gate = threading.Event()
    gate.set()
    for name in ("gather", "scatter"):
        copy = getattr(Lane, name)
        monkeypatch.setattr(Lane, name, lambda *args, copy=copy: gate.wait(30) and copy(*args))
    yield gate
    gate.set()


@pytest.fixture
def moved(monkeypatch):
    """The number of blocks that were copied, by direction."""
    counts = {"gather": 0, "scatter": 0}
    for name in counts:

        def counting(lane, pieces, name=name, copy=getattr(Lane, name)):  # noqa: B008
            counts[name] += sum(len(piece.blocks) for piece in pieces)
            copy(lane, pieces)

        monkeypatch.setattr(Lane, name, counting)
    return counts


def step_until(engine, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the engine never got there"
        engine.step()


def entries(folder):
    return sorted(folder.rglob("*.kv"))


class TestVllm(scenarios.WholeEngineScenarios):
    hybrids: ClassVar = {"window": (WINDOW, FULL), "state": (STATE, FULL)}


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_every_layout_hits_after_a_restart(start, layout):
    first = start(layout=layout)
    assert first.hit(PROMPT) == 0
    first.close()
    assert start(layout=layout, blocks=150).hit(PROMPT) == HIT


def test_another_layout_of_the_same_size_misses(start):
    start(layout="LBNHC").hit(PROMPT)
    assert start(layout="LBHNC").hit(PROMPT) == 0


def test_blocks_that_the_kernel_splits(start):
    engine = start(kernel_block=8)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]


@architectures
@pytest.mark.parametrize("overlap", [False, True])
def test_every_architecture_hits(start, layers, overlap):
    engine = start(layers, overlap=overlap)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]
    assert engine.hit(PROMPT + prompt(1, 90)) == HIT
    assert engine.hit(PROMPT + prompt(1, 90)) == 384


@architectures
def test_a_prompt_of_whole_blocks_leaves_something_to_compute(start, layers):
    engine, left = start(layers), 1 if set(layers) <= {FULL, MLA} else 16
    assert [engine.hit(PROMPT[:HIT]), engine.hit(PROMPT[:HIT])] == [0, HIT - left]
    assert engine.hit(PROMPT[:HIT], reset=False) == HIT - 16
    assert engine.hit(PROMPT) >= HIT - 16


def test_nothing_is_moved_twice(start, moved):
    engine = start()
    engine.hit(PROMPT)
    assert engine.hit(PROMPT, reset=False) == HIT
    assert moved == {"gather": 18, "scatter": 0}
    engine.hit(PROMPT[:100])  # loads 6 blocks, which vLLM then has
    assert engine.hit(PROMPT + prompt(1, 16), reset=False) == HIT
    assert moved == {"gather": 19, "scatter": 18}


@pytest.mark.parametrize("layers", [(FULL, FULL), (WINDOW, FULL), (CHUNKED, FULL)])
@pytest.mark.parametrize("overlap", [False, True])
def test_generated_tokens_are_saved(start, layers, overlap):
    engine = start(layers, overlap=overlap)
    request = engine.add(PROMPT, 330)
    engine.drain()
    assert engine.hit(request.all_token_ids) == 624


def test_rejected_drafts_are_not_saved(start, llama):
    engine = start(config=rig.configure(llama, speculative_config=NGRAM))
    requests = [engine.add(prompt(seed, 30), 19 + seed) for seed in range(16)]
    engine.drain()
    assert sum(engine.computed.values()) > sum(request.num_tokens for request in requests)
    plain = start()
    for request in requests:
        assert plain.hit(request.all_token_ids) >= (request.num_tokens - 1) // 16 * 16


@pytest.mark.parametrize("overlap", [False, True])
def test_an_aborted_request_keeps_what_it_computed(start, overlap):
    engine = start(overlap=overlap)
    request = engine.add(PROMPT, 200)
    step_until(engine, lambda: request.num_tokens == 345)
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert engine.hit(request.all_token_ids) == 336


@architectures
@pytest.mark.parametrize("overlap", [False, True])
def test_slow_copies_in_a_crowded_engine(start, llama, layers, overlap, monkeypatch):
    """Blocks are freed and reused all the time, by pre-emption, aborts and sliding windows."""
    for name in ("gather", "scatter"):
        copy = getattr(Lane, name)
        monkeypatch.setattr(Lane, name, lambda *args, copy=copy: time.sleep(0.004) or copy(*args))
    config, chance = rig.configure(llama, max_model_len=256), random.Random(0)
    engine = start(layers, config=config, blocks=25 * len(set(layers)), overlap=overlap)
    prompts = [prompt(seed % 5, 120) + prompt(seed, seed) for seed in range(24)]
    requests = [engine.add(tokens, 80) for tokens in prompts]
    while engine.scheduler.has_unfinished_requests():
        engine.step()
        if chance.random() < 0.02:
            aborted = chance.choice(requests).request_id
            engine.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert any(request.num_preemptions for request in requests)
    finished = [r for r in requests if r.status == RequestStatus.FINISHED_LENGTH_CAPPED]
    assert all(engine.hit(request.all_token_ids) >= 112 for request in finished)


def test_a_pre_empted_request_resumes_from_the_store(start):
    engine = start(blocks=70)
    requests = [engine.add(prompt(seed, 500), 300) for seed in range(2)]
    engine.drain()
    assert requests[1].num_preemptions
    assert engine.computed["1"] < 800 + 64


def test_others_run_during_a_load_and_an_abort_waits_for_it(start, gate):
    engine = start()
    engine.hit(PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    gate.clear()
    loading = engine.add(PROMPT)
    step_until(engine, lambda: loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    step_until(engine, engine.add(prompt(1, 10), 5).is_finished)
    assert loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.scheduler.finish_requests(loading.request_id, RequestStatus.FINISHED_ABORTED)
    engine.step()
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 199 - 18
    gate.set()
    engine.drain()


def test_a_reset_succeeds_during_a_save_and_does_not_spoil_it(start, gate):
    engine = start(blocks=70)
    gate.clear()
    step_until(engine, engine.add(PROMPT).is_finished)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    crowd = engine.add(prompt(1, 1000))  # needs the blocks that are being saved
    for _ in range(10):
        engine.step()
    assert not crowd.is_finished()
    gate.set()
    engine.drain()
    assert engine.hit(PROMPT) == HIT


def test_sleep_waits_for_saves_and_keeps_the_entries(start, gate):
    engine = start()
    gate.clear()
    request = engine.add(PROMPT, 200)
    step_until(engine, lambda: request.num_tokens == 345)
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    threading.Timer(0.05, gate.set).start()
    engine.ranks[0].sleep()
    engine.drain()
    assert engine.hit(request.all_token_ids) == HIT


def test_a_stuck_store_delays_no_other_step_and_then_misses(start, monkeypatch):
    engine, stuck = start(), threading.Event()
    engine.hit(PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    monkeypatch.setattr(Cache, "stored", lambda *_: stuck.wait(30))
    waiting, running = engine.add(PROMPT), engine.add(prompt(1, 10), 3)
    step_until(engine, running.is_finished)
    assert not waiting.is_finished()
    engine.drain()
    stuck.set()
    assert engine.computed[waiting.request_id] == len(PROMPT)


@architectures
@pytest.mark.parametrize("overlap", [False, True])
def test_a_damaged_store_costs_a_recompute_and_heals(start, layers, overlap, monkeypatch, tmp_path):
    monkeypatch.setenv("KVKEEP_MEMORY", "0")
    first = start(layers)
    first.hit(PROMPT)
    first.close()
    for path in entries(tmp_path):
        spoil(path)
    engine = start(layers, overlap=overlap)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]


@pytest.mark.parametrize("layers", [(FULL, FULL), (WINDOW, FULL)])
def test_a_hit_that_never_loads_is_offered_once(start, layers, monkeypatch):
    engine, tries = start(layers), []
    engine.hit(PROMPT)

    def broken(lane, pieces):
        raise RuntimeError("the device is gone")

    load = Cache.load
    monkeypatch.setattr(Cache, "load", lambda *a, **named: tries.append(a) or load(*a, **named))
    monkeypatch.setattr(Lane, "scatter", broken)
    assert engine.hit(PROMPT) == 0
    assert len(tries) == 1


@pytest.mark.parametrize("layers", [(FULL, FULL), (WINDOW, FULL)])
@pytest.mark.parametrize("apart", [False, True])
def test_ranks_hit_together(start, layers, apart, tmp_path):
    folders = [tmp_path / f"machine-{rank}" for rank in range(4)] if apart else ()
    first = start(layers, tp=2, pp=2, folders=folders)
    assert [first.hit(PROMPT), first.hit(PROMPT)] == [0, HIT]
    first.close()
    assert start(layers, tp=2, pp=2, folders=folders).hit(PROMPT) == HIT
    assert start(layers, tp=2, folders=folders).hit(PROMPT) == 0


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda path: [*map(spoil, entries(path))]])
def test_a_hit_needs_every_shard(start, tmp_path, lose):
    folders = [tmp_path / "near", tmp_path / "far"]
    first = start(tp=2, folders=folders)
    first.hit(PROMPT)
    first.close()
    lose(folders[1])
    engine = start(tp=2, folders=folders)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]


@pytest.mark.parametrize(("machines", "copies"), [((0, 0, 0, 0), 1), ((0, 0, 1, 1), 2)])
def test_mla_is_stored_once_on_each_machine(start, moved, tmp_path, machines, copies):
    engine = start((MLA, MLA), tp=4, folders=[tmp_path / str(machine) for machine in machines])
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]
    assert moved["gather"] == 18 * copies


@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_new_weights_miss_and_leave_the_old_entries_alone(start, announced, overlap):
    engine = start(overlap=overlap)
    engine.hit(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_connector=announced)
    engine.ranks[0].update_weights(2)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]
    assert start().hit(PROMPT) == HIT


def test_weights_written_in_place_on_one_rank_are_seen_after_a_reset(start):
    engine = start(tp=2)
    engine.hit(PROMPT)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.hit(PROMPT) == HIT
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.ranks[1].model.weight.data.fill_(2)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]


def test_weights_written_in_place_are_seen_after_a_plain_reset(start):
    engine = start()
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]
    engine.ranks[0].model.weight.data.fill_(2)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]


def test_kv_that_vllm_kept_from_old_weights_is_not_saved(start, monkeypatch, moved):
    engine = start()
    engine.hit(PROMPT)
    engine.ranks[0].update_weights(2)
    with monkeypatch.context() as patch:
        patch.setattr(rig.Rank, "_attend", lambda *_: None)  # vLLM itself now reads stale KV
        assert engine.hit(PROMPT + prompt(1, 100), reset=False) == HIT
    assert moved["gather"] == 18
    assert engine.hit(PROMPT) == 0


def test_prompt_logprobs_are_computed_in_full(start):
    engine = start()
    assert engine.hit(PROMPT, sampling={"prompt_logprobs": 1}) == 0
    assert engine.hit(PROMPT, sampling={"prompt_logprobs": 1}) == 0
    assert engine.hit(PROMPT) == HIT


def test_a_producer_answers_only_once_a_decoder_can_hit(start, llama, monkeypatch):
    monkeypatch.setenv("KVKEEP_MEMORY", "0")
    producer = start(config=rig.configure(llama, {"kv_role": "kv_producer"}))
    consumer = start(config=rig.configure(llama, {"kv_role": "kv_consumer"}))
    assert [consumer.hit(PROMPT), consumer.hit(PROMPT)] == [0, 0]
    gather = Lane.gather
    monkeypatch.setattr(Lane, "gather", lambda *args: time.sleep(0.2) or gather(*args))
    step_until(producer, producer.add(PROMPT).is_finished)
    assert consumer.hit(PROMPT) == HIT


@pytest.mark.parametrize("role", ["kv_both", "kv_consumer"])
def test_only_a_decoder_waits_for_every_load(start, llama, monkeypatch, role):
    monkeypatch.delenv("KVKEEP_WAIT")
    engine = start(config=rig.configure(llama, {"kv_role": role}))
    assert engine.store.settings.wait == (role == "kv_consumer")


def test_vllms_own_prefix_cache_may_be_off(start, llama):
    config = rig.configure(llama, enable_prefix_caching=False)
    engine = start(config=config)
    assert [engine.hit(PROMPT), engine.hit(PROMPT, reset=False)] == [0, HIT]
    with pytest.raises(ValueError, match="--enable-prefix-caching"):
        start((STATE, FULL), config=config)


def test_disabled_it_touches_nothing(start, monkeypatch, tmp_path):
    monkeypatch.setenv("KVKEEP_DISABLE", "1")
    engine = start()
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, 0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("connector", "message"),
    [
        ({"kv_load_failure_policy": "fail"}, '"kv_load_failure_policy": "recompute"'),
        ({"kv_connector_extra_config": {"memroy": "1GiB"}}, "did you mean memory"),
        ({"kv_connector_extra_config": {"disk": "lots"}}, "disk: 'lots' is not a usable size"),
        ({"kv_connector_extra_config": {"disk": 8000}}, "disk: '8000' has no unit"),
        ({"kv_connector_extra_config": {"ttl": 7}}, "ttl: '7' is not clear as an age"),
    ],
)
def test_bad_settings_stop_the_start(start, llama, connector, message):
    with pytest.raises(ValueError, match=message):
        start(config=rig.configure(llama, connector))


@pytest.mark.parametrize(
    ("options", "hit"),
    [
        ({"max_model_len": 512, "seed": 1, "enforce_eager": True}, HIT),
        ({"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}}, 0),
        ({"dtype": "float16"}, 0),
        ({"load_format": "dummy"}, 0),
        ({"additional_config": {"of_a_plugin": 1}}, 0),
    ],
)
def test_only_what_shapes_kv_is_in_the_key(start, llama, options, hit):
    start().hit(PROMPT)
    assert start(config=rig.configure(llama, **options)).hit(PROMPT) == hit


def test_dummy_weights_hit_only_within_their_run(start, llama):
    config = rig.configure(llama, load_format="dummy")
    engine = start(config=config, tp=2)
    assert [engine.hit(PROMPT), engine.hit(PROMPT)] == [0, HIT]
    assert start(config=config, tp=2).hit(PROMPT) == 0
