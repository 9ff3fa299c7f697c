import threading

from kvkeep import machine
from kvkeep.cache.background import disk_writer
from kvkeep.cache.job import Lane
from tests.engine import Engine, entry_files, prompt


def test_writes_wait_for_a_load_but_not_for_ever(open_store, folder, monkeypatch):
    def scatter(*args, scatter=Lane.scatter):
        loading.set()
        may_end.wait()
        scatter(*args)

    monkeypatch.setattr(machine, "cores", lambda: 2)  # the load keeps one copier
    store, loading, may_end = open_store(), threading.Event(), threading.Event()
    engine = Engine(store)
    engine.save(prompt(1, 1))
    store.flush()
    monkeypatch.setattr(Lane, "scatter", scatter)
    load = engine.cache.load(prompt(1, 1), [200])
    try:
        loading.wait()
        engine.save(prompt(2, 1))
        store.flush()
        assert len(entry_files(folder)) == 2

        monkeypatch.setattr(disk_writer, "_GIVES_WAY_FOR", 600)
        engine.save(prompt(3, 1))
        assert not may_end.wait(0.2)
        assert len(entry_files(folder)) == 2
    finally:
        may_end.set()
    load.result()
    store.flush()
    assert len(entry_files(folder)) == 3
