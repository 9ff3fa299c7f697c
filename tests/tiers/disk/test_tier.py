import errno
import os
import shutil
import sqlite3
import stat
import threading
from contextlib import closing
from pathlib import Path

import pytest

from kvkeep.cache import saving
from kvkeep.cache.background import sources
from kvkeep.inspection import Inspection
from kvkeep.tiers.disk import adoption
from kvkeep.tiers.format.files import read_entry
from kvkeep.tiers.records.folder import Folder
from tests.engine import BLOCK_BYTES, Engine, entry_files, prompt, stored_bytes

PROMPT = prompt(1, 32)
DISK = 4 << 20  # entries of 8 blocks


@pytest.fixture
def store(open_store):
    return open_store(memory=0, disk=DISK)


@pytest.fixture
def engine(store):
    engine = Engine(store)
    assert engine.save(PROMPT) == 32
    return engine


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "left"),
    [
        (lambda paths: flip(paths[2], 3 * BLOCK_BYTES + 5), 19),
        (lambda paths: flip(paths[2], 0), 16),
        (lambda paths: flip(paths[2], -4000), 16),
        (lambda paths: os.truncate(paths[2], 50_000), 16),
        (lambda paths: os.truncate(paths[2], 0), 16),
        (lambda paths: paths[2].unlink(), 16),
        (lambda paths: shutil.copy(paths[0], paths[2]), 16),
    ],
)
def test_damage_ends_the_hit_there_and_the_next_save_repairs_it(engine, folder, damage, left):
    damage(entry_files(folder))
    assert engine.load(PROMPT) == engine.lookup(PROMPT) == left
    assert engine.save(PROMPT) == engine.load(PROMPT) == 32


def test_a_save_restores_the_disks_copy_of_what_memory_holds(open_store, engine, folder):
    both = open_store(disk=DISK)
    promoter = Engine(both)
    assert promoter.load(PROMPT) == 32
    entry_files(folder)[1].unlink()
    assert engine.load(PROMPT) == 8
    promoter.save(PROMPT)
    assert both.flush() == 0
    assert engine.load(PROMPT) == 32


def test_check_finds_rows_that_sqlite_accepts_but_that_disagree(store, engine, folder):
    with closing(sqlite3.connect(next(folder.rglob("ledger.db")))) as ledger, ledger:
        ledger.execute("UPDATE blocks SET entry = entry + 100")
    with Inspection(folder) as inspection:
        assert inspection.check(fix=True, advance=int).ledger == "a block has no entry"
    assert engine.load(PROMPT) == 32


def test_rows_lost_in_a_power_cut_come_back_a_little_with_each_save(
    open_store, store, engine, folder, monkeypatch
):
    store.close()
    ledger = next(folder.rglob("ledger.db"))
    earlier = ledger.read_bytes()
    with open_store(memory=0, disk=DISK) as later:
        Engine(later).save(prompt(2, 32))
    ledger.write_bytes(earlier)
    (ledger.parent / "owners/killed").touch()
    for shard in (0, 80, 160):
        Path(Folder(folder).draft(shard << 8)).touch()

    monkeypatch.setattr(adoption, "_SWEPT_AT_ONCE", 1)
    reopened = open_store(memory=0, disk=DISK)
    reopened.flush()
    assert len(list(folder.rglob("*.tmp"))) == 3
    engine = Engine(reopened)
    for seed in range(3, 16):
        engine.save(prompt(seed, 1))
        reopened.flush()
    assert not list(folder.rglob("*.tmp"))
    assert engine.load(prompt(2, 32)) == 32


def test_a_folder_deleted_under_a_running_store_is_made_again(open_store, engine, folder):
    shutil.rmtree(folder)
    assert engine.load(PROMPT) == 0
    assert engine.save(PROMPT) == 32
    assert Engine(open_store(memory=0, disk=DISK)).load(PROMPT) == 32


def test_a_full_disk_costs_one_warning_and_saving_resumes(store, folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = Engine(store)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", full)
        assert [engine.save(PROMPT), engine.save(PROMPT), store.flush()] == [0, 0, 2]
    assert len(caplog.records) == 1
    assert stored_bytes(folder) == 0
    assert [engine.save(PROMPT), store.flush(), engine.load(PROMPT)] == [32, 0, 32]


def test_a_reserve_of_free_space_is_left(engine, folder, monkeypatch, caplog):
    before, usage = stored_bytes(folder), shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    assert engine.save(prompt(2, 64)) == 32
    assert stored_bytes(folder) == before
    assert "nearly full" in caplog.text


def test_a_default_budget_grows_when_space_is_freed(open_store, folder, monkeypatch):
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(folder.parent)._replace(free=20_000)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        open_store(memory=0, disk=None).close()
    store = open_store(memory=0, disk=None)
    store.flush()
    assert Engine(store).save(PROMPT) == 32


def test_no_store_evicts_what_another_has_yet_to_write(open_store, stall):
    first, second = (open_store(memory="1MiB") for _ in range(2))
    resume = stall("pwritev")
    assert Engine(first).save(prompt(1, 48)) == 48
    threading.Timer(0.3, resume.set).start()
    assert Engine(second).save(prompt(2, 48)) == 48
    assert first.flush() == second.flush() == 0
    reader = Engine(open_store(memory=0))
    assert reader.load(prompt(1, 48)) == reader.load(prompt(2, 48)) == 48


@pytest.fixture
def stall(monkeypatch):
    """Makes a system call hang until the returned event is set."""
    resume = threading.Event()

    def stall_(name):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args: resume.wait() and real(*args))
        return resume

    yield stall_
    resume.set()


def test_a_stalled_read_is_a_miss_and_never_lands_later(open_store, engine, stall, monkeypatch):
    monkeypatch.setattr(sources, "_DISK_PATIENCE", 0.1)
    store = open_store(disk=DISK)
    reader, resume = Engine(store), stall("preadv")
    assert reader.load(PROMPT) == 0
    reader.memory.fill_(7)
    resume.set()
    store.close()
    assert (reader.memory == 7).all()


def test_a_stalled_disk_drops_saves_but_memory_serves(open_store, stall, monkeypatch):
    monkeypatch.setattr(saving, "_GRACE_SECONDS", 0.1)
    store = open_store(memory="1MiB")
    engine, resume = Engine(store), stall("pwritev")
    for seed in range(4):
        assert engine.save(prompt(seed, 32)) == engine.load(prompt(seed, 32)) == 32
    resume.set()
    assert store.flush() == 4  # the first was overwritten in memory before it could be written
    assert Engine(open_store(memory=0)).load(prompt(0, 32)) == 0


def test_files_are_for_their_owner_alone(engine, folder):
    assert not [p for p in (folder, *folder.rglob("*")) if stat.S_IMODE(p.stat().st_mode) & 0o077]


def test_only_a_named_budget_shrinks_the_store(open_store, store, engine, folder):
    store.close()
    open_store(memory=0, disk=None).close()
    assert len(entry_files(folder)) == 4
    smaller = open_store(memory=0, disk=300_000)
    smaller.flush()
    assert stored_bytes(folder) <= 300_000
    assert Engine(smaller).load(PROMPT) == 16


def test_a_ledger_is_never_rebuilt_from_a_damaged_key(open_store, store, engine, folder):
    """A flipped bit would offer a block under the key of another prompt."""
    store.close()
    path = entry_files(folder)[2]
    flip(path, path.read_bytes().rindex(read_entry(path).key(5)))
    next(folder.rglob("ledger.db")).unlink()
    reopened = open_store(memory=0, disk=None)
    reopened.flush()
    assert Engine(reopened).lookup(PROMPT) == 16
