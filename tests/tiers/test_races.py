"""What can happen to a store behind the back of a process that uses it."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from kvkeep.inspection import Inspection
from kvkeep.tiers.disk.quota import Quota
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.tier import Tier
from tests.engine import BLOCK_BYTES, Engine, entry_files, prompt

PROMPT = prompt(1, 8)


@pytest.mark.parametrize(("memory", "disk"), [("16MiB", "64MiB"), ("16MiB", 0), (0, "64MiB")])
def test_replicas_that_save_one_prompt_at_once_store_it_once(open_store, monkeypatch, memory, disk):
    stores = [open_store(memory, disk) for _ in range(2)]
    engines, publish = list(map(Engine, stores)), Tier.publish
    both = {name: threading.Barrier(2, timeout=60) for name in ("memory", "disk")}

    def publish_together(tier, slots):
        if slots:
            both[tier.name].wait()
        return publish(tier, slots)

    with monkeypatch.context() as patch:
        patch.setattr(Tier, "publish", publish_together)
        (other := threading.Thread(target=engines[1].save, args=(PROMPT,))).start()
        assert engines[0].save(PROMPT) == 8
        other.join()
        assert [store.flush() for store in stores] == [0, 0]
    for tier in filter(None, stores[0]._runtime().tiers):
        assert [size for _, _, size in tier.usage()] == [8 * BLOCK_BYTES]
    assert len(entry_files(stores[0].settings.dir)) == bool(disk)
    assert engines[1].load(PROMPT) == 8


def test_a_write_that_outlasts_its_ledger_leaves_no_file_uncounted(open_store, folder, monkeypatch):
    store, write = open_store(), DiskTier.write

    def write_late(*args):
        (Folder(folder).records / "ledger.db").unlink()
        open_store(memory=0).flush()  # rebuilds it, from a folder that is still empty
        write(*args)

    with monkeypatch.context() as patch:
        patch.setattr(DiskTier, "write", write_late)
        Engine(store).save(PROMPT)
        assert store.flush() == 1
    assert not entry_files(folder)


def test_a_running_process_finds_the_files_of_a_killed_one(open_store, folder, monkeypatch):
    monkeypatch.setattr("kvkeep.tiers.indexing.index._RECLAIM_EVERY", 0)
    store = open_store(memory=0)
    store.flush()
    (draft := Path(Folder(folder).draft(1))).touch()
    (Folder(folder).owners / "killed").touch()
    Engine(store).save(PROMPT)
    store.flush()
    assert not draft.exists()


def test_a_reservation_whose_owners_file_is_gone_is_freed(open_store, folder):
    with open_store(memory=0) as store:
        Engine(store).save(PROMPT)
    change_ledger(folder, "UPDATE entries SET owner = 'gone'")
    open_store(memory=0).flush()
    assert not entry_files(folder)


def test_check_repairs_a_wrong_count_of_the_space_in_use(open_store, folder):
    with open_store(memory=0) as store:
        Engine(store).save(PROMPT)
    change_ledger(folder, "UPDATE tier SET space = '4096'")
    with Inspection(folder) as inspection:
        assert "space" in inspection.check(fix=True, advance=int).ledger
        assert not inspection.check(fix=False, advance=int).problems


def test_check_does_not_take_an_eviction_under_way_for_a_missing_file(
    open_store, folder, monkeypatch
):
    store, give = open_store(memory=0), Quota.give
    Engine(store).save(PROMPT)
    retired, asked, surviving = threading.Event(), threading.Event(), Tier.surviving

    def give_slowly(quota, slot):
        give(quota, slot)
        retired.set()
        asked.wait(60)

    def ask(tier, ids, *, settled=False):
        if settled:
            asked.set()
        return surviving(tier, ids, settled=settled)

    with Inspection(folder) as inspection:
        inspection.check(fix=False, advance=int)
        monkeypatch.setattr(Quota, "give", give_slowly)
        monkeypatch.setattr(Tier, "surviving", ask)
        (clearing := threading.Thread(target=store.clear)).start()
        retired.wait(60)
        findings = inspection.check(fix=False, advance=int)
        asked.set()
        clearing.join()
    assert not findings.problems


def change_ledger(folder, sql):
    with closing(sqlite3.connect(Folder(folder).records / "ledger.db")) as ledger, ledger:
        ledger.execute(sql)
