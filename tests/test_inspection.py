import shutil
import sqlite3
from contextlib import closing

import pytest

from kvkeep import Model
from kvkeep.inspection import Inspection, snapshot_of
from kvkeep.metrics.events import Reason
from kvkeep.tiers.memory.arena import arena_of
from tests.engine import MODEL, Engine, entry_files, prompt, save_three_ways

PROMPT = prompt(1, 32)


def test_looking_creates_nothing_and_changes_no_budget(open_store, folder, monkeypatch):
    assert snapshot_of(folder).models == []
    assert not folder.exists()
    open_store().close()
    monkeypatch.setenv("KVKEEP_DISK", "1MiB")
    assert snapshot_of(folder).budgets == {"disk": 64 << 20}
    assert not arena_of(folder).exists()


def test_a_prompt_is_explained_under_each_identity(open_store, folder):
    store = open_store()
    Engine(store).save(PROMPT)
    Engine(store, model=Model(MODEL.name, "tuned"))
    store.flush()
    with Inspection(folder) as inspection:
        tuned, base = inspection.explain(MODEL.name, PROMPT[:50] + prompt(2, 9))
    assert (base.hit_tokens, base.miss.reason) == (48, Reason.DIVERGED)
    assert (tuned.hit_tokens, tuned.miss.reason) == (0, Reason.OTHER_IDENTITY)


@pytest.mark.parametrize(
    ("conditions", "left"),
    [
        ({}, [0, 0, 0]),
        ({"model": "other"}, [32, 32, 0]),
        ({"model": "unknown"}, [32, 32, 32]),
        ({"salt": "tenant"}, [32, 0, 32]),
        ({"unused_for": 1800}, [0, 32, 32]),
    ],
)
def test_clear_takes_what_it_is_told_to(open_store, folder, conditions, left):
    loadable = save_three_ways(open_store(), PROMPT)
    with Inspection(folder) as inspection:
        inspection.clear(**conditions)
    assert loadable() == left


def test_check_finds_every_kind_of_problem_and_fixes_it(open_store, folder, tmp_path):
    with open_store(0, "4MiB") as store:
        Engine(store).save(prompt(2, 8))
    (stray,) = entry_files(folder)
    shutil.copy(stray, tmp_path / "kept")
    store = open_store(0, "4MiB")
    store.clear()
    engine = Engine(store)
    engine.save(PROMPT)
    _, _, damaged, missing = entry_files(folder)
    damaged.write_bytes(b"\0" + damaged.read_bytes()[:-1])
    missing.unlink()
    shutil.copy(tmp_path / "kept", stray)

    with Inspection(folder) as inspection:
        for fix in (False, True):
            found = inspection.check(fix=fix, advance=lambda _: None)
            assert [found.damaged, found.missing, found.unlisted] == [[damaged], [missing], [stray]]
        assert inspection.check(fix=False, advance=lambda _: None).problems == 0
    assert [engine.load(PROMPT), engine.load(prompt(2, 8))] == [16, 8]


def test_the_first_look_at_a_ledger_that_lacks_a_table_sees_the_entries(open_store, folder):
    with open_store(memory=0) as store:
        Engine(store).save(PROMPT)
    before = snapshot_of(folder).used(tier="disk")
    with closing(sqlite3.connect(next(folder.rglob("ledger.db")))) as ledger:
        ledger.execute("DROP TABLE pinned")
    assert snapshot_of(folder).used(tier="disk") == before > 0
