"""Releases whose databases differ, on one store."""

import zlib
from contextlib import contextmanager

import pytest

from benchmarks.servers import wait_for
from kvkeep.inspection import Inspection, snapshot_of
from kvkeep.policy.forecast import Forecast
from kvkeep.tiers.indexing import tables
from kvkeep.tiers.records import history, journal
from kvkeep.tiers.records.folder import RECORDS_VERSION, Folder
from tests.engine import BLOCK_BYTES, Engine, prompt

FIRST, SECOND = prompt(1, 8), prompt(2, 8)


@contextmanager
def next_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvkeep.tiers.records.folder.RECORDS_VERSION", RECORDS_VERSION + 1)
        yield


def test_the_version_is_raised_whenever_a_database_changes():
    schemas = " ".join(module._SCHEMA for module in (tables, history, journal)).split()
    digest = zlib.crc32(" ".join(schemas).encode() + Forecast().state)
    assert (RECORDS_VERSION, digest) == (1, 674129357)


def test_entries_outlive_an_upgrade_and_its_undoing(open_store, folder):
    with open_store() as store:
        Engine(store).save(FIRST)
    with next_release():
        assert snapshot_of(folder).used(tier="disk") == 8 * BLOCK_BYTES
        with open_store() as store:
            assert Engine(store).load(FIRST) == Engine(store).save(SECOND) == 8
    (store := open_store()).flush()
    assert Engine(store).load(FIRST) == Engine(store).load(SECOND) == 8
    assert len(list(folder.rglob("ledger.db"))) == 1
    assert not snapshot_of(folder).values("kind")  # no fault


def test_the_disk_is_one_releases_until_its_last_process_ends(
    open_store, folder, monkeypatch, caplog
):
    monkeypatch.setattr("kvkeep.cache.caretaker._PERIOD", 0.05)
    old = open_store()
    Engine(old).save(FIRST)
    old.flush()
    with next_release():
        new = Engine(store := open_store())
        with pytest.raises(OSError, match="does not open"):
            store.clear()
        with Inspection(folder) as inspection, pytest.raises(OSError, match="does not open"):
            inspection.clear()
    assert "another release of kvkeep is using" in caplog.text
    assert [new.load(FIRST), new.save(SECOND), new.load(SECOND)] == [0, 8, 8]
    assert [Engine(old).load(FIRST), Engine(old).load(SECOND)] == [8, 0]
    assert not Folder(folder).path.joinpath(f"records-v{RECORDS_VERSION + 1}/ledger.db").exists()
    old.close()
    wait_for(lambda: new.load(FIRST) == 8)
