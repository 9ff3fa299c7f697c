import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest

from kvkeep.tiers.memory import arena
from kvkeep.tiers.memory.region import CHUNK
from kvkeep.tiers.records import locks
from kvkeep.tiers.records.database import Database
from kvkeep.transfer.cpu import CpuMover
from tests.engine import Engine, prompt, run, start

PROMPT = prompt(1, 32)
HALF_SAVED = """
    from kvkeep.transfer.cpu import CpuMover
    engine = Engine(kvkeep.Store(sys.argv[1], "1MiB", sys.argv[2]))
    CpuMover.gather = lambda *_: print("copying", flush=True) or sys.stdin.read()
    engine.save(prompt(2, 64))
"""


def test_processes_share_the_tier_and_the_last_removes_it(open_store, folder):
    store = open_store(disk=0)
    engine = Engine(store)
    run("Engine(kvkeep.Store(sys.argv[1], '16MiB', 0)).save(prompt(1, 32))", folder)
    assert engine.load(PROMPT) == 32
    store.close()
    assert not arena.arena_of(folder).exists()


@pytest.mark.parametrize("disk", [0, "1100KiB"])
def test_a_writers_slots_are_reclaimed_only_when_it_is_dead(open_store, folder, disk, monkeypatch):
    monkeypatch.setattr("kvkeep.tiers.indexing.index._RECLAIM_EVERY", 0)
    store = open_store("1MiB", disk)
    engine = Engine(store)
    with start(HALF_SAVED, folder, disk) as writer:
        try:
            assert writer.stdout.readline().startswith("copying")
            assert engine.lookup(prompt(2, 64)) == 0
            assert disk or engine.save(PROMPT) == 0
        finally:
            writer.kill()
    assert engine.save(PROMPT) == engine.load(PROMPT) == 32
    assert store.flush() == 0
    assert not disk or Engine(open_store(0, disk)).load(PROMPT) == 32


@pytest.mark.usefixtures("own_shared_memory")
def test_the_next_store_frees_the_arena_of_a_killed_one(open_store, tmp_path):
    other = tmp_path / "other"
    code = """if True:
        import os, pathlib, sys, kvkeep.tiers.memory.arena
        kvkeep.tiers.memory.arena.ROOT = pathlib.Path(sys.argv[2])
        store = kvkeep.Store(sys.argv[1], "1MiB")
        os.kill(os.getpid(), 9)
    """
    assert subprocess.call([sys.executable, "-c", code, other, arena.ROOT]) == -signal.SIGKILL
    assert arena.arena_of(other).exists()
    open_store().close()
    assert not arena.arena_of(other).exists()


@pytest.mark.parametrize(("disk", "restored"), [(0, 0), ("64MiB", 32)])
def test_a_slot_reused_during_the_copy_is_not_served(open_store, monkeypatch, disk, restored):
    store = open_store("1MiB", disk)
    reader, writer = Engine(store), Engine(open_store("1MiB", 0))
    reader.save(PROMPT)
    store.flush()

    def overtaken(mover, pieces, after, scatter=CpuMover.scatter):
        writer.save(prompt(2, 64))
        scatter(mover, pieces, after)

    monkeypatch.setattr(CpuMover, "scatter", overtaken)
    assert reader.load(PROMPT) == restored


def test_a_stopped_process_costs_saves_but_no_hits(open_store, folder, monkeypatch):
    monkeypatch.setattr("kvkeep.tiers.records.database.DEADLINE", 0.05)
    store = open_store(disk=0)
    engine = Engine(store)
    engine.save(PROMPT)
    with Database(next(arena.arena_of(folder).rglob("index.db"))).writing():
        assert [engine.save(prompt(2, 8)), store.flush(), engine.load(PROMPT)] == [0, 1, 32]
    assert engine.save(prompt(2, 8)) == 8


def test_a_process_stopped_while_joining_costs_the_memory_tier(open_store, folder, monkeypatch):
    monkeypatch.setattr(arena, "DEADLINE", 0.05)
    open_store()
    with locks.FileLock(arena.arena_of(folder)):
        engine = Engine(open_store())
    assert engine.save(PROMPT) == engine.load(PROMPT) == 32


def test_small_shared_memory_gives_a_smaller_tier_and_the_remedy(open_store, monkeypatch, caplog):
    usage = shutil.disk_usage(arena.ROOT)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    assert Engine(open_store("2GiB", 0)).save(prompt(1, 64)) == 32
    assert "--shm-size" in caplog.text


def test_shared_memory_that_runs_out_shrinks_the_tier(open_store, monkeypatch, caplog):
    def limited(fd, start, size, allocate=os.posix_fallocate):
        if start + size > CHUNK:
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(fd, start, size)

    monkeypatch.setattr(os, "posix_fallocate", limited)
    engine = Engine(open_store("64MiB", 0))
    kept = [engine.save(prompt(seed, 256)) for seed in range(7)]
    assert kept == [256] * 4 + [0] + [256] * 2
    assert engine.load(prompt(6, 256)) == 256
    assert caplog.text.count("--shm-size") == 1


def test_an_arena_that_others_can_read_is_not_used(open_store, folder, caplog):
    folder.mkdir()
    planted = arena.arena_of(folder)
    planted.mkdir()
    try:
        planted.chmod(0o777)
        assert Engine(open_store(disk=0)).save(PROMPT) == 0
        assert "not a private folder" in caplog.text
    finally:
        planted.rmdir()


def test_a_large_tier_takes_memory_only_as_it_comes_into_use(open_store, folder):
    assert Engine(open_store("2GiB", 0)).save(PROMPT) == 32
    backed = sum(path.stat().st_blocks * 512 for path in arena.arena_of(folder).rglob("*"))
    assert 0 < backed <= 10 * CHUNK  # with the index, and 128 MiB that are prepared ahead
