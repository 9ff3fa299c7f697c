"""What a store keeps: by what it has learned, by pins, by age and under the write limit."""

import sqlite3
import threading
import time
from contextlib import closing

import numpy as np
import pytest

import kvkeep
from benchmarks import traffic
from benchmarks.eviction import stored_hit_rate
from kvkeep.cache.job import Blocks
from kvkeep.identity.chain import Chain
from kvkeep.inspection import Inspection
from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import Counter
from kvkeep.simulator.replay import hit_rates
from kvkeep.tiers.format import files
from kvkeep.tiers.indexing.index import Index
from tests.engine import BLOCK_BYTES, BLOCK_TOKENS, MODEL, Engine, entry_files, prompt

SIZE = 64 * BLOCK_BYTES
TIERS = pytest.mark.parametrize("tiers", [(SIZE, 0), (0, SIZE)], ids=["memory", "disk"])


def history_file(folder):
    return next(folder.rglob("history.db"))


def requests_seen(folder):
    with closing(sqlite3.connect(history_file(folder))) as db:
        return db.execute("SELECT tick FROM clock").fetchone()[0] % 2**20


def serve(engine, tokens):
    hit = engine.lookup(tokens)
    engine.cache.save(tokens, range(len(tokens) // BLOCK_TOKENS)).result()
    return hit


def hot_among_scans(engine, rounds, first=0):
    """Returns the last round's hit on a prompt that LRU loses between any two uses."""
    for number in range(first, first + rounds):
        hit = serve(engine, prompt(1, 8))
        for scan in range(5):
            serve(engine, prompt(10 + 5 * number + scan, 16))
    return hit


@TIERS
@pytest.mark.parametrize(("policy", "hit"), [("default", 8), ("lru", 0)])
def test_a_prompt_that_comes_back_survives_scans(folder, tiers, policy, hit):
    with kvkeep.Store(folder, *tiers, policy=policy) as store:
        assert hot_among_scans(Engine(store), 18) == hit


def test_a_one_off_that_waits_for_the_disk_does_not_keep_others_out_of_memory(
    open_store, monkeypatch
):
    store, caught_up = open_store(SIZE, 16 * SIZE), threading.Event()
    engine = Engine(store)
    hot_among_scans(engine, 18)
    store.clear()
    for seed in range(500, 508):  # each comes back, and so gets a lease
        for _ in range(3):
            serve(engine, prompt(seed, 8))
    store.flush()
    write = files.write_file
    monkeypatch.setattr(files, "write_file", lambda *args: caught_up.wait() and write(*args))
    try:
        for seed in (600, 601):
            engine.cache.save(prompt(seed, 2), range(2)).result()
        chain = Chain.from_tokens(prompt(601, 2), BLOCK_TOKENS)
        assert engine.cache._cache.held(chain)["memory"][0].all()
    finally:
        caught_up.set()


def test_a_new_memory_tier_starts_with_what_was_learned(folder):
    for rounds, first in ((18, 0), (2, 18)):
        with kvkeep.Store(folder, SIZE, 0) as store:
            assert hot_among_scans(Engine(store), rounds, first) == 8


def test_a_store_gets_the_simulators_hit_rate():
    trace = traffic.trace("retrieval", 400)
    ours, lru = (hit_rates(trace, p, [400 * trace.block_tokens])[0] for p in ("default", "lru"))
    assert ours > 1.05 * lru
    assert stored_hit_rate(trace, 400) == pytest.approx(ours, rel=0.02)


def test_turns_that_miss_are_requests_of_their_own(open_store, folder):
    store = open_store(SIZE, 0)
    engine = Engine(store)
    for blocks in (8, 12):
        assert engine.load(prompt(1, blocks)) == 0
        engine.save(prompt(1, blocks))
        store.clear()
    assert requests_seen(folder) == 2


def test_named_requests_need_no_lookup_between_them(open_store, folder):
    engine = Engine(open_store())
    cache, (mover,) = engine.cache._cache, engine.cache._movers
    for request, blocks in (("a", 4), ("a", 8), ("b", 6), ("b", 12), ("c", 14)):
        chain = Chain.from_tokens(prompt(1, blocks), BLOCK_TOKENS)
        cache.save(chain, [Blocks(mover, range(blocks))], request=request).result()
    assert requests_seen(folder) == 3


def test_a_load_and_the_saves_that_follow_are_one_request(open_store, folder):
    store = open_store()
    engine = Engine(store)
    for turn in (10, 40):
        engine.load(prompt(1, turn + 20))
        for blocks in (turn, turn + 10, turn + 20):
            engine.save(prompt(1, blocks))
    store.flush()
    assert requests_seen(folder) == 2


def test_parts_are_one_request_and_go_from_the_tail(open_store, folder):
    engine = Engine(open_store(SIZE, 0))
    hot_among_scans(engine, 18)
    cache, (mover,) = engine.cache._cache, engine.cache._movers
    before, chain = requests_seen(folder), Chain.from_tokens(prompt(2, 40), BLOCK_TOKENS)
    at = cache.resume(chain.head(0))
    for hashes in np.split(chain.hashes, 10):
        part = Chain(hashes, BLOCK_TOKENS)
        if cache.save(part, [Blocks(mover, range(4))], at).result() < part.tokens:
            break  # as SGLang does
        at = at.after(part)
    assert requests_seen(folder) == before + 1
    for seed in range(900, 916):
        serve(engine, prompt(seed, 4))
        (held,) = cache.stored(chain)
        assert held.sum() * BLOCK_TOKENS == cache.lookup(chain)
    assert held.sum() < 40


def test_a_damaged_history_starts_afresh(folder):
    with kvkeep.Store(folder, SIZE, 0) as store:
        Engine(store).save(prompt(1, 8))
    history_file(folder).write_bytes(b"\1" * 8192)
    with kvkeep.Store(folder, SIZE, 0) as store:
        assert [Engine(store).save(prompt(seed, 8)) for seed in (1, 2)] == [8, 8]
    assert requests_seen(folder) == 1


@TIERS
@pytest.mark.parametrize("stored_first", [True, False])
def test_a_pin_holds_until_it_is_removed(open_store, tiers, stored_first):
    engine, other = Engine(open_store(*tiers)), Engine(open_store(*tiers))
    if stored_first:
        engine.save(prompt(1, 24))
    assert engine.cache.pin(prompt(1, 16)) == 16 * BLOCK_TOKENS * stored_first
    engine.cache.pin(prompt(1, 8))
    engine.save(prompt(1, 24))
    for seed, (unpinned, left) in enumerate([(5, 16), (16, 8), (8, 0)], 2):
        assert engine.cache.unpin(prompt(1, unpinned)) == (unpinned != 5)
        other.save(prompt(seed, 100))
        assert other.load(prompt(1, 24)) == left


def test_a_pin_outlives_its_process_and_the_time_to_live(folder):
    with kvkeep.Store(folder, SIZE, SIZE) as store:
        Engine(store).save(prompt(1, 8))
        Engine(store).cache.pin(prompt(1, 8))
    with kvkeep.Store(folder, SIZE, SIZE, ttl=0.001) as store:
        assert Engine(store).load(prompt(1, 8)) == 8


def test_a_pin_outlives_the_ledger_and_the_memory_tier(folder):
    with kvkeep.Store(folder, SIZE, SIZE) as store:
        Engine(store).cache.pin(prompt(1, 8))
    next(folder.rglob("ledger.db")).unlink()
    for tiers in ((SIZE, 0), (0, SIZE)):
        with kvkeep.Store(folder, *tiers) as store:
            engine = Engine(store)
            engine.save(prompt(1, 8))
            engine.save(prompt(2, 100))
            assert engine.load(prompt(1, 8)) == 8


def test_a_pinned_prefix_is_written_whatever_the_limit(open_store):
    engine = Engine(open_store(0, SIZE, write_limit=4 * BLOCK_BYTES))
    engine.cache.pin(prompt(1, 12))
    assert engine.save(prompt(1, 20)) == 12


def test_pins_may_not_fill_a_tier(open_store):
    engine = Engine(open_store(SIZE, 0))
    engine.cache.pin(prompt(1, 30))
    with pytest.raises(ValueError, match="over 50% of the memory tier"):
        engine.cache.pin(prompt(2, 3))
    with pytest.raises(ValueError, match="whole block"):
        engine.cache.pin([1])


def test_entries_expire_after_their_last_use(folder, monkeypatch):
    now, hours = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: now() + hours[0] * 3600 * 10**9)
    with kvkeep.Store(folder, SIZE, SIZE, ttl="3h") as store:
        engine = Engine(store)
        engine.save(prompt(1, 8))
        engine.save(prompt(2, 8))
        store.flush()
        hours[0] = 2
        assert engine.load(prompt(1, 8)) == 8
        store.flush()
        hours[0] = 4
        assert [engine.lookup(prompt(1, 8)), engine.lookup(prompt(2, 8))] == [8, 0]
        assert engine.load(prompt(2, 8)) == 0
    files, expire = len(entry_files(folder)), Index.expire
    # Still under way when the store closes.
    monkeypatch.setattr(Index, "expire", lambda index: time.sleep(0.1) or expire(index))
    kvkeep.Store(folder, SIZE, SIZE, ttl="3h").close()
    assert len(entry_files(folder)) == files // 2
    with Inspection(folder) as inspection:
        assert inspection.explain(MODEL.name, prompt(2, 8))[0].miss.reason == Reason.EXPIRED


def test_the_write_limit_is_shared_and_remembered(folder):
    for seed, kept in ((1, 10), (2, 6), (3, 0)):
        with kvkeep.Store(folder, 0, SIZE, write_limit=16 * BLOCK_BYTES) as store:
            assert Engine(store).save(prompt(seed, 10)) == kept
            assert store.flush() == 0
    with kvkeep.Store(folder, 0, SIZE) as store:
        Engine(store).load(prompt(2, 10))
        Engine(store).load(prompt(2, 10))
    with Inspection(folder) as inspection:
        snapshot = inspection.snapshot()
        assert inspection.explain(MODEL.name, prompt(3, 10))[0].miss.reason == Reason.WRITE_LIMIT
    assert snapshot.write_limit.binding
    assert snapshot.total(Counter.READ_BACK_BYTES) == 6 * BLOCK_BYTES


def test_a_process_without_a_limit_does_not_refill_the_allowance(open_store):
    limited, free = (Engine(open_store(0, SIZE, write_limit=n * BLOCK_BYTES)) for n in (16, 0))
    turns = (limited, free, limited)
    assert [engine.save(prompt(seed, 10)) for seed, engine in enumerate(turns)] == [10, 10, 6]


@pytest.mark.parametrize("setting", [{"policy": "arc"}, {"ttl": "-1"}, {"write_limit": "much"}])
def test_a_bad_setting_is_named(folder, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        kvkeep.Store(folder, **setting)
