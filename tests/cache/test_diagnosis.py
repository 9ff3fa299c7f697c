"""Provokes each reason for a miss."""

import os
import threading

import pytest
import torch

from kvkeep import Kind, Model
from kvkeep.cache.background import sources
from kvkeep.cache.job import NO_BLOCK
from kvkeep.inspection import Inspection
from kvkeep.metrics.events import Reason
from tests.cache.test_cache import CHAIN, Pool
from tests.engine import MODEL, Engine, entry_files, prompt

PROMPT = prompt(1, 32)


@pytest.fixture
def last_miss(folder):
    def last_miss_(store):
        store.flush()
        with Inspection(folder) as inspection:
            return inspection.requests(1)[0].prefill.miss

    return last_miss_


@pytest.fixture
def store(open_store):
    return open_store(memory=0, disk="4MiB")  # entries of 8 blocks


@pytest.fixture
def engine(store):
    engine = Engine(store)
    engine.save(PROMPT)
    return engine


def test_a_full_hit_is_no_miss(store, engine, last_miss):
    engine.load([*PROMPT, 1, 2, 3, 4])
    assert last_miss(store) is None


@pytest.mark.parametrize(("tokens", "start"), [(prompt(2, 8), 0), (prompt(1, 40), 128)])
def test_never_seen(store, engine, last_miss, tokens, start):
    engine.load(tokens)
    engine.save(tokens)
    assert (last_miss(store).reason, last_miss(store).start) == (Reason.NEVER_SEEN, start)


@pytest.mark.parametrize(("at", "block"), [(41, "40 to 43"), (66, "64 to 67")])
def test_diverged(store, engine, last_miss, at, block):
    engine.load([*PROMPT[:at], 7, *PROMPT[at + 1 :]])
    assert last_miss(store).reason == Reason.DIVERGED
    assert last_miss(store).detail.endswith(f"tokens {block}")


def test_evicted(store, engine, last_miss):
    engine.save(prompt(2, 230))
    assert 0 < engine.load(PROMPT) < 32
    assert last_miss(store).reason == Reason.EVICTED


@pytest.mark.parametrize(
    ("model", "dtype", "difference"),
    [
        (Model(MODEL.name, "tuned"), torch.uint8, "weights 'weights' (here 'tuned')"),
        (Model(MODEL.name, "weights", 0, 2), torch.uint8, "tp_size 1 (here 2)"),
        (MODEL, torch.int8, "dtype 'uint8' (here 'int8')"),
    ],
)
def test_other_identity_names_the_field(store, engine, last_miss, model, dtype, difference):
    store.bind(list(engine.memory.view(dtype)), model, 4).load(PROMPT, range(32)).result()
    assert last_miss(store).reason == Reason.OTHER_IDENTITY
    assert last_miss(store).detail == f"is stored under {difference}"


def test_another_tenants_prompt_is_not_given_away(store, engine, last_miss):
    engine.load(PROMPT, salt="tenant")
    assert last_miss(store).reason == Reason.NEVER_SEEN


def test_damaged(store, engine, last_miss, folder):
    os.truncate(entry_files(folder)[2], 100)
    engine.load(PROMPT)
    assert (last_miss(store).reason, last_miss(store).start) == (Reason.DAMAGED, 64)


def test_too_slow(store, engine, last_miss, monkeypatch):
    resume = threading.Event()
    monkeypatch.setattr(sources, "_DISK_PATIENCE", 0.05)
    monkeypatch.setattr(os, "preadv", lambda *args, real=os.preadv: resume.wait() and real(*args))
    engine.load(PROMPT)
    resume.set()
    assert last_miss(store).reason == Reason.TOO_SLOW


def test_dropped(store, last_miss, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda *_: 0)
    engine = Engine(store)
    engine.save(PROMPT)
    engine.load(PROMPT)
    assert last_miss(store).reason == Reason.DROPPED


def test_no_snapshot_and_not_loaded(store, last_miss):
    full, state = Pool(Kind.full()), Pool(Kind.state())
    cache = store.open(MODEL, [full.group, state.group])
    cache.save(CHAIN, [full.at(range(16)), state.at([NO_BLOCK] * 3 + [0])])
    cache.record_prefill(CHAIN, 64, restored=16)
    assert last_miss(store).reason == Reason.NO_SNAPSHOT
    cache.record_prefill(CHAIN, 64, restored=0)
    assert last_miss(store).reason == Reason.NOT_LOADED
