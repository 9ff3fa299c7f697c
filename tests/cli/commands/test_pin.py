import kvkeep
from tests.engine import Engine


def test_pins_are_listed_and_removed(cli, model, manual):
    cli("warm", "--model", model, manual)
    assert "pinned 128 tokens, of which 128" in cli("pin", "--model", model, manual)
    assert [(pin["tokens"], pin["label"]) for pin in cli("pin", "--json")] == [(128, str(manual))]
    assert "not pinned" in cli("pin", "--remove", "other", status=1)
    assert "Removed 1 pin" in cli("pin", "--remove", f"{manual.parent}/./{manual.name}")
    assert "Nothing is pinned" in cli("pin")
    assert "0.0% of the" in cli("stats")


def test_only_the_named_file_is_unpinned(cli, model, manual, open_store, monkeypatch):
    monkeypatch.chdir(manual.parent)
    with open_store() as store:
        Engine(store, model=kvkeep.Model("m", "w")).cache.pin(range(8))
    cli("pin", "--model", "m", "--tokenizer", model, manual.name)
    assert "not pinned" in cli("pin", "--remove", ".", status=1)
    assert "Removed 1 pin" in cli("pin", "--remove", manual, manual.name)
    [from_python] = cli("pin", "--json")
    assert cli("pin", "--json", "--remove", from_python["id"]) == {"removed": [from_python["id"]]}


def test_a_pin_is_for_every_shard_of_each_engines_latest_identity(cli, model, manual, folder):
    shards = [("old", 0, 1, "a 1"), ("new", 0, 2, "a 2"), ("new", 1, 2, "a 2"), ("old", 0, 1, "b")]
    for weights, rank, size, engine in shards:
        with kvkeep.Store(folder) as store:
            Engine(store, model=kvkeep.Model("m", weights, rank, size, config={"engine": engine}))
    cli("pin", "--model", "m", "--tokenizer", model, manual)
    assert len(cli("pin", "--json")) == 3
