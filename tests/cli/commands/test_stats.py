import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvkeep.metrics.events import Compute, Decode
from tests.cli.terminal import in_terminal
from tests.engine import BLOCK_BYTES, MODEL, Engine, prompt


@pytest.fixture
def store(open_store):
    """One miss and one hit of 128 tokens, which take 10 ms each to compute."""
    store = open_store()
    engine = Engine(store)
    store.record(MODEL.name, Compute(100, 1.0))
    engine.load(prompt(1, 32))
    engine.save(prompt(1, 32))
    engine.load(prompt(1, 32))
    store.flush()
    return store


def hit_rate(text):
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return families["kvkeep_cache_hit_rate"].samples[0].value


def test_figures_by_model_and_tier(cli, store):
    size = 32 * BLOCK_BYTES
    held = {"used_bytes": size, "written_bytes": size, "read_back_bytes": 0, "evictions": 0}
    figures = cli("stats", "--json")
    assert figures["tiers"]["memory"] == {"used_bytes": size, "budget_bytes": 16 << 20}
    assert figures["models"][MODEL.name] == {
        "requests": 2,
        "prompt_tokens": 256,
        "restored_tokens": 128,
        "dropped_saves": 0,
        "hit_rate": 0.5,
        "saved_seconds": pytest.approx(1.28),
        "bypassed": [],
        "misses": {"never_seen": {"requests": 1, "tokens": 128}},
        "tiers": {
            "memory": held | {"hit_tokens": 128, "read_bytes": size},
            "disk": held | {"hit_tokens": 0, "read_bytes": 0},
        },
    }
    text = " ".join(cli("stats").split())
    assert "Hit rate 50.0% (128 of 256 prompt tokens, 2 requests) Time saved 1.28 seconds" in text
    assert "memory 512 KiB 128 512 KiB 512 KiB 0" in text
    assert "never_seen 1 128" in text


def test_speculation_shows_only_once_it_has_happened(cli, store):
    assert "Speculation" not in cli("stats")
    store.record(MODEL.name, Decode(steps=10, proposed_tokens=40, accepted_tokens=25))
    store.flush()
    model = cli("stats", "--json")["models"][MODEL.name]
    assert (model["spec_accept_length"], model["spec_accept_rate"]) == (3.5, 0.625)
    assert "3.50 tokens a step, 62.5% of draft tokens accepted" in cli("stats")


def test_metrics_are_printed(cli, store):
    assert hit_rate(cli("stats", "--prometheus")) == 0.5


def test_metrics_are_served_on_loopback_and_afresh(store, folder):
    with in_terminal("stats", "--dir", folder, "--serve", 0) as terminal:
        terminal.expect("/metrics")
        url = terminal.shown.decode().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert hit_rate(direct.open(url).read().decode()) == 0.5
        Engine(store).load(prompt(2, 64))
        store.flush()
        assert hit_rate(direct.open(url).read().decode()) == 0.25


def test_a_port_in_use_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (error,) = cli("stats", "--serve", taken.getsockname()[1], status=1).splitlines()
    assert "already in use" in error


@pytest.mark.parametrize("address", ["", "http", "70000", "localhost:", "::1:80"])
def test_a_bad_address_is_refused(cli, address):
    assert "is not an address" in cli("stats", "--serve", address, status=2)


def test_what_the_remote_holds_is_unknown_not_zero(cli, open_store, tmp_path, monkeypatch):
    monkeypatch.setenv("KVKEEP_REMOTE", f"{tmp_path.as_uri()}/shared?timeout=20s")
    with open_store() as store:
        Engine(store).save(prompt(1, 32))
    remote = cli("stats", "--json")["models"][MODEL.name]["tiers"]["remote"]
    assert (remote["used_bytes"], remote["evictions"]) == (None, None)
    assert "remote - 0 0 bytes 512 KiB -" in " ".join(cli("stats").split())
    rows = cli("stats", "--prometheus").splitlines()
    assert not [row for row in rows if "evictions" in row and "remote" in row]
