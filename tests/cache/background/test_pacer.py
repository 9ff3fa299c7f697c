"""Load or recompute."""

import threading
import time

import pytest

import kvkeep
from kvkeep.cache.background import pacer
from kvkeep.inspection import Inspection
from kvkeep.metrics.events import Compute, Reason
from kvkeep.policy import pace
from kvkeep.tiers.format import files
from kvkeep.tiers.records.journal import Errand
from kvkeep.tiers.remote.shared_folder import SharedFolder
from tests.engine import MODEL, Engine, prompt

TOKENS = prompt(1, 8)


@pytest.fixture(autouse=True)
def _impatient(_isolated_settings, monkeypatch):
    monkeypatch.delenv("KVKEEP_WAIT")


@pytest.fixture
def disk(monkeypatch):
    """While it is `slow`, reads take twice as long as a load may."""
    slow, read = threading.Event(), files.read_file

    def read_file(*args):
        time.sleep(2 * pace.deadline(0) * slow.is_set())
        return read(*args)

    monkeypatch.setattr(files, "read_file", read_file)
    slow.set()
    return slow


def timed_engine(store, seconds=0.001):
    engine = Engine(store)
    engine.save(TOKENS)
    store.record(MODEL.name, Compute(1000, seconds))
    store.flush()
    store._runtime().pacer.refresh()
    return engine


def test_a_slow_disk_is_bypassed_for_all_and_probed_later(open_store, folder, disk, monkeypatch):
    store = open_store(memory=0)
    engine = timed_engine(store)
    assert [(engine.lookup(TOKENS), engine.load(TOKENS)) for _ in range(3)] == [(8, 0)] * 3
    disk.clear()
    assert engine.lookup(TOKENS) == engine.load(TOKENS) == 0

    store._runtime().pacer._thread.submit(int).result()
    with Inspection(folder) as inspection:
        ((_, hit, miss),) = inspection.explain(MODEL.name, TOKENS)
        assert (hit, miss.reason) == (0, Reason.TOO_SLOW)
        assert "bypassed" in miss.detail
        assert inspection.snapshot().bypassed == {MODEL.name: ["disk"]}

    time.sleep(2 * pace.deadline(0))  # for the abandoned reads
    later = time.time() + 10
    monkeypatch.setattr(pacer.time, "time", lambda: later)
    assert engine.lookup(TOKENS) == engine.load(TOKENS) == 8


def test_a_remote_that_is_slow_to_answer_stops_delaying_misses(open_store, tmp_path, monkeypatch):
    store = open_store(remote=f"{(tmp_path / 'shared').as_uri()}?timeout=1m")
    engine, answer = timed_engine(store), threading.Event()
    link = store._runtime().remote.link
    monkeypatch.setattr(SharedFolder, "get", lambda _, names: answer.wait() and [None] * len(names))
    trips = link.round_trips
    assert [engine.lookup(prompt(seed, 8)) for seed in range(2, 8)] == [0] * 6
    answer.set()
    assert link.round_trips == trips + 3
    assert link.up
    assert store._runtime().pacer.bypassed(MODEL.name) == ["remote"]


def test_memory_is_never_bypassed(open_store):
    store = open_store()
    engine = timed_engine(store)
    for _ in range(3):
        store._runtime().pacer.note(Errand(MODEL.name, "disk", "load"), late=True)
    assert engine.lookup(TOKENS) == engine.load(TOKENS) == 8


def test_a_load_waits_as_long_as_recomputing_would_take(open_store, disk):
    assert timed_engine(open_store(memory=0), seconds=1000).load(TOKENS) == 8


def test_a_decode_only_instance_waits(folder, disk):
    with kvkeep.Store(folder, 0, "64MiB", wait=True) as store:
        assert timed_engine(store).load(TOKENS) == 8


def test_rests_grow_until_a_probe_succeeds():
    bypass, now, rests = pace.Bypass(), 0.0, []
    for _ in range(11):
        bypass = bypass.after(late=True, now=now)
        rests.append(max(bypass.until - now, 0))
        now += rests[-1]
    assert rests == [0, 0, 5, 10, 20, 40, 80, 160, 320, 320, 320]
    assert bypass.after(late=False, now=now) == pace.Bypass()
