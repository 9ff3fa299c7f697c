import shutil

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvkeep import Model
from kvkeep.inspection import snapshot_of
from kvkeep.metrics.events import Compute, Decode, Prefill
from kvkeep.metrics.prometheus import StoreCollector
from tests.engine import BLOCK_BYTES, MODEL, Engine, entry_files, prompt, run

GAUGES = ("cache_hit_rate", "spec_accept_length", "spec_accept_rate")


@pytest.fixture
def scrape(folder):
    """Flushes a store, and returns a function that gives a sample's value, or None."""

    def scrape_(store):
        store.flush()
        text = generate_latest(StoreCollector(lambda: snapshot_of(folder))).decode()
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

        def value(name, model=MODEL.name, **labels):
            labels |= {"model": model} if model else {}
            matches = (s for s in samples if (s.name, s.labels) == (f"kvkeep_{name}", labels))
            return next((sample.value for sample in matches), None)

        return value

    return scrape_


def test_each_gauge_moves_only_in_its_own_phase(open_store, scrape):
    store = open_store()
    steps = [
        (Prefill(100, 50), [50 / 100, None, None]),
        (Decode(steps=0, proposed_tokens=0, accepted_tokens=0), [50 / 100, None, None]),
        (Decode(steps=2, proposed_tokens=8, accepted_tokens=6), [50 / 100, 8 / 2, 6 / 8]),
        (Prefill(300, 0), [50 / 400, 8 / 2, 6 / 8]),
        (Decode(steps=3, proposed_tokens=12, accepted_tokens=0), [50 / 400, 11 / 5, 6 / 20]),
    ]
    for event, expected in steps:
        store.record(MODEL.name, event)
        assert list(map(scrape(store), GAUGES)) == pytest.approx(expected)


def test_a_load_that_failed_is_a_miss(open_store, scrape, folder):
    store = open_store(memory=0)
    engine = Engine(store)
    engine.save(prompt(1, 8))
    entry_files(folder)[0].unlink()
    assert [engine.lookup(prompt(1, 8)), engine.load(prompt(1, 8))] == [8, 0]
    value = scrape(store)
    assert value("cache_hit_rate") == 0
    assert value("missed_tokens_total", reason="damaged") == 32
    assert value("faults_total", None, kind="an entry is unreadable, and will be recomputed") == 1


def test_tiers_are_told_apart_and_ranks_counted_once(open_store, scrape):
    ranks = [Model(MODEL.name, "w", rank, 2) for rank in (0, 1)]
    writer, store = open_store(memory=0), open_store()
    for model in ranks:
        Engine(writer, model=model).save(prompt(1, 8))
        engine = Engine(store, model=model)
        engine.load(prompt(1, 8))
        engine.save(prompt(1, 10))
        engine.load(prompt(1, 10))
    writer.flush()
    value = scrape(store)
    assert [value("prefills_total"), value("restored_tokens_total")] == [2, 72]
    assert [value("hit_tokens_total", tier=tier) for tier in ("disk", "memory")] == [32, 40]
    assert value("read_bytes_total", tier="disk") == 2 * 8 * BLOCK_BYTES
    for name in ("written_bytes_total", "used_bytes"):
        assert value(name, tier="disk") == value(name, tier="memory") == 2 * 10 * BLOCK_BYTES
    assert value("transfer_seconds_bucket", operation="load", tier="disk", le="+Inf") == 2
    assert value("budget_bytes", None, tier="memory") == 16 << 20


def test_processes_add_up_and_time_saved_uses_anothers_timing(open_store, scrape, folder):
    code = """
        from kvkeep.metrics.events import Compute, Prefill
        store = kvkeep.Store(sys.argv[1])
        store.record(MODEL.name, Prefill(1000, 0))
        store.record(MODEL.name, Compute(1000, 2.0))
    """
    run(code, folder)
    store = open_store()
    store.record(MODEL.name, Prefill(1000, 990))
    store.record(MODEL.name, Compute(10, 0.5))  # too short to say what a token costs
    value = scrape(store)
    assert [value("cache_hit_rate"), value("saved_seconds_total")] == pytest.approx([0.495, 1.98])


def test_evictions_are_counted_for_the_model_that_lost_them(open_store, scrape):
    store = open_store("1MiB", 0)
    Engine(store).save(prompt(1, 64))
    Engine(store, model=Model(None, "w")).save(prompt(1, 6))
    value = scrape(store)
    assert value("evictions_total", tier="memory") == 6  # so small a tier has entries of one block
    assert value("used_bytes", "unnamed", tier="memory") == 6 * BLOCK_BYTES


def test_a_models_name_stays_text(open_store, scrape):
    store, name = open_store(), "a\"} 1\n\\b'); --模型"
    Engine(store, model=Model(name, "w")).load(prompt(1, 2))
    assert scrape(store)("prefills_total", name) == 1


def test_a_deleted_journal_starts_again_with_the_models_names(open_store, scrape, folder):
    store = open_store(disk=0)
    engine = Engine(store)
    store.flush()
    shutil.rmtree(next(folder.iterdir()))
    engine.save(prompt(1, 2))
    assert scrape(store)("written_bytes_total", tier="memory") == 2 * BLOCK_BYTES
