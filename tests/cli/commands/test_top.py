import itertools
import types

from kvkeep.cli.commands import top
from kvkeep.tiers.memory.arena import arena_of
from tests.cli.terminal import in_terminal
from tests.engine import BLOCK_BYTES, MODEL, Engine, prompt


def instead_of_waiting(monkeypatch, work):
    """Every interval then takes two seconds."""
    clock = types.SimpleNamespace(sleep=lambda _: work(), monotonic=itertools.count(0, 2).__next__)
    monkeypatch.setattr(top, "time", clock)


def test_throughput_is_that_of_the_interval(cli, open_store, monkeypatch):
    store = open_store()
    engine = Engine(store)
    engine.save(prompt(1, 32))
    engine.load(prompt(2, 8))
    store.flush()
    instead_of_waiting(monkeypatch, lambda: (engine.load(prompt(1, 32)), store.flush()))
    now = cli("top", "--json")["models"][MODEL.name]["per_second"]
    assert (now["requests"], now["prompt_tokens"], now["restored_tokens"]) == (0.5, 64, 64)
    assert now["tiers"]["memory"]["read_bytes"] == 16 * BLOCK_BYTES
    assert now["tiers"]["memory"]["written_bytes"] == 0
    assert cli("top", "--count", 3).count("256 KiB/s") == 3


def test_the_memory_tier_can_go_between_samples(cli, open_store, folder, monkeypatch):
    store, alive = open_store(), []
    instead_of_waiting(
        monkeypatch, lambda: (store.close(), alive.append(arena_of(folder).exists()))
    )
    assert list(cli("top", "--json")["tiers"]) == ["disk"]
    assert alive == [False]


def test_on_a_terminal_it_follows_the_store_until_q(open_store, folder):
    with in_terminal("top", "--dir", folder, "--interval", 0.1) as terminal:
        terminal.expect("No store is at")
        with open_store() as store:
            Engine(store).load(prompt(1, 8))
        terminal.expect("never_seen")
        terminal.type("q")
        terminal.expect("\x1b[?1049l")  # back to the shell's screen
        assert terminal.process.wait(60) == 0


def test_an_interval_must_be_a_number(cli):
    assert "nan is not a number of seconds" in cli("top", "--interval", "nan", status=2)
