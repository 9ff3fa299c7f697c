import gc
import shutil
import threading

import kvkeep
from benchmarks.servers import wait_for
from kvkeep.tiers.memory import arena
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.locks import FileLock
from tests.engine import Engine, entry_files, prompt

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
    shutil.rmtree(owners := Folder(folder).path / "owners")
    wait_for(lambda: any(owners.glob("*")))
