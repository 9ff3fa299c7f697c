import gc
import os
import shutil
import threading
from contextlib import ExitStack

import pytest

import kvkeep
from benchmarks.servers import wait_for
from kvkeep.inspection import Inspection
from kvkeep.tiers.memory import arena
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.locks import FileLock
from tests.engine import Engine, entry_files, prompt, run

PROMPT = prompt(1, 8)


def test_a_dropped_store_finishes_its_saves_and_frees_everything(folder, open_store):
    before = set(threading.enumerate())
    engine = Engine(kvkeep.Store(folder, "16MiB", "64MiB"))
    gc.collect()
    assert engine.save(PROMPT) == 8  # a cache keeps its store open
    del engine
    gc.collect()
    wait_for(lambda: set(threading.enumerate()) <= before)
    assert not arena.arena_of(folder).exists()
    assert Engine(open_store()).load(PROMPT) == 8


@pytest.mark.usefixtures("own_shared_memory")
def test_tiers_that_a_stopped_process_kept_shut_open_later(folder, open_store, monkeypatch):
    monkeypatch.setattr(arena, "DEADLINE", 0)
    monkeypatch.setitem(FileLock.__init__.__kwdefaults__, "timeout", 0)
    Folder(folder).create()
    arena.arena_of(folder).mkdir(mode=0o700)
    with FileLock(arena.arena_of(folder)), FileLock(Folder(folder).path / "lock", create=True):
        store = open_store()
        engine = Engine(store)
        assert engine.save(PROMPT) == 0
    wait_for(lambda: all(store._runtime().tiers))
    assert engine.save(PROMPT) == 8
    assert store.flush() == 0
    assert Engine(open_store(memory=0)).load(PROMPT) == Engine(open_store(disk=0)).load(PROMPT) == 8
    assert entry_files(folder)


def test_a_process_whose_presence_was_deleted_shows_itself_again(folder, open_store):
    open_store(memory=0)
    shutil.rmtree(owners := Folder(folder).owners)
    wait_for(lambda: any(owners.glob("*")))


@pytest.mark.parametrize("name", ["*", "*/data", "*/index.db", "*/index.db-wal"])
def test_a_memory_tier_that_loses_a_file_starts_afresh(folder, open_store, monkeypatch, name):
    monkeypatch.setattr("kvkeep.cache.caretaker._PERIOD", 0.05)
    store = open_store(disk=0)
    engine, old = Engine(store), store._runtime()
    assert engine.save(PROMPT) == 8
    (path,) = arena.arena_of(folder).glob(name)
    (shutil.rmtree if path.is_dir() else os.unlink)(path)
    wait_for(lambda: not old.memory)
    assert engine.save(prompt(2, 8)) == 8
    assert Engine(open_store(disk=0)).load(prompt(2, 8)) == 8


def test_clear_reaches_memory_after_the_folder_was_replaced(folder, open_store, monkeypatch):
    monkeypatch.setattr("kvkeep.cache.caretaker._PERIOD", 0.05)
    store = open_store(disk=0)
    engine, old = Engine(store), store._runtime()
    assert engine.save(PROMPT) == 8
    folder.rename(folder.with_name("away"))  # a deleted folder's inode may be given out again
    folder.mkdir(exist_ok=True)
    wait_for(lambda: not old.memory, 10)
    assert [engine.load(PROMPT), engine.save(PROMPT)] == [0, 8]
    with Inspection(folder) as inspection:
        inspection.clear()
    assert engine.load(PROMPT) == 0


def test_a_memory_tier_without_its_index_is_never_joined(folder, open_store, monkeypatch):
    monkeypatch.setattr("kvkeep.cache.caretaker._PERIOD", 60)
    first = Engine(open_store(disk=0))
    assert first.save(PROMPT) == first.load(PROMPT) == 8
    next(arena.arena_of(folder).glob("*/index.db")).unlink()
    assert Engine(open_store(disk=0)).save(prompt(2, 8)) == 8
    assert first.load(PROMPT) == 8  # which checks the bytes


def test_a_memory_tier_without_its_log_is_never_joined(folder, monkeypatch):
    """By another process, since SQLite shares a deleted -shm file within one."""
    monkeypatch.setattr("kvkeep.cache.caretaker._PERIOD", 60)
    ends = {folder / "wal": "wal", folder / "shm": "shm", folder / "both": "*"}
    with ExitStack() as stack:
        engines = [Engine(stack.enter_context(kvkeep.Store(f, "16MiB", 0))) for f in ends]
        for engine, (store, end) in zip(engines, ends.items(), strict=True):
            assert engine.save(PROMPT) == engine.load(PROMPT) == 8
            for path in list(arena.arena_of(store).glob(f"*/index.db-{end}")):
                path.unlink()
        code = """
            from kvkeep.tiers.records import database
            database.DEADLINE = database._READ_DEADLINE = 0
            for store in sys.argv[1:]:
                print(Engine(kvkeep.Store(store, "16MiB", 0)).save(prompt(2, 8)))
        """
        saved = run(code, *ends).split()
        assert [engine.load(PROMPT) for engine in engines] == [8] * 3  # which checks the bytes
        assert saved == ["0"] * 3
