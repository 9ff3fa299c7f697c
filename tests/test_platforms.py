"""Each test takes a facility away, or makes it behave as its documentation allows."""

import errno
import fcntl
import os
import shutil
import sqlite3
import sys
import threading

import pytest

from kvkeep import machine
from kvkeep.tiers.memory import arena
from kvkeep.tiers.memory import tier as memory
from kvkeep.tiers.records import database, locks
from kvkeep.transfer import choice, portable
from tests.engine import Engine, prompt, run

PROMPT = prompt(1, 32)


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's facilities away")
def test_as_on_a_mac_that_forbids_executable_memory(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = """
        import ctypes, mmap, psutil, tempfile
        from pathlib import Path
        from click.testing import CliRunner

        # psutil asks sysctl there.
        memory, mounts = psutil.virtual_memory(), psutil.disk_partitions(all=True)
        psutil.virtual_memory, psutil.disk_partitions = lambda: memory, lambda all: mounts
        def refuse(event, args):
            if event in ("open", "os.mkdir") and str(args[0]).startswith(MISSING):
                raise FileNotFoundError(args[0])
        MISSING = ("/proc", "/sys", "/dev/shm")
        sys.addaudithook(refuse)
        os.path.isdir = lambda path, real=os.path.isdir: path not in MISSING and real(path)
        del os.O_DIRECT, os.posix_fallocate, os.sched_getaffinity, mmap.MADV_HUGEPAGE
        sys.platform, mmap.PAGESIZE = "darwin", 16384
        for name in [name for name in sys.modules if name.startswith(("kvkeep", "tests"))]:
            del sys.modules[name]
        is_forbidden = ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0  # PR_SET_MDWE, from Linux 6.3

        import kvkeep
        from kvkeep.cli import main
        from tests.engine import Engine
        for budgets in ({"memory": 5_000_000}, {"memory": 0}):
            with kvkeep.Store(sys.argv[1], **budgets) as store:
                engine = Engine(store)
                print(engine.save(prompt(1, 32)), store.flush(), engine.load(prompt(1, 32)))
                print(len(list(Path(tempfile.gettempdir()).glob("kvkeep-*/*/data"))))
        assert type(engine.cache._movers[0]).__name__ == ["CpuMover", "PortableMover"][is_forbidden]
        for command in ("doctor", "check", "stats"):
            print(CliRunner().invoke(main, [command, "--dir", sys.argv[1]]).exit_code)
    """
    assert run(code, folder).splitlines() == ["32 0 32", "1", "32 0 32", "0", "0", "0", "0"]


def assert_works(store):
    engine = Engine(store)
    assert [engine.save(PROMPT), store.flush(), engine.load(PROMPT)] == [32, 0, 32]


def test_a_file_system_without_direct_io_or_a_write_ahead_log(open_store, folder, monkeypatch):
    def refuse_direct(path, flags, *args, real=os.open, **options):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", refuse_direct)
    monkeypatch.setattr(machine, "is_network_folder", lambda _: True)
    assert_works(open_store(memory=0))
    assert not list(folder.rglob("*-wal"))


def patch_io(monkeypatch, replacement):
    for name in ("preadv", "pwritev"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, real=real: replacement(real, *args))


def test_direct_io_that_wants_pages_of_64_kib(open_store, monkeypatch):
    def strict(real, fd, buffers, offset):
        is_direct = fcntl.fcntl(fd, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0)
        if is_direct and any(len(buffer) % 65536 for buffer in buffers):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, buffers, offset)

    patch_io(monkeypatch, strict)
    assert_works(open_store(memory=0))


@pytest.mark.parametrize("most", [8192, 3000])
@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_reads_and_writes_that_stop_short(open_store, tmp_path, monkeypatch, most, tier):
    patch_io(monkeypatch, lambda real, fd, buffers, at: real(fd, [buffers[0][:most]], at))
    if tier == "remote":
        monkeypatch.setenv("KVKEEP_REMOTE", f"file://{tmp_path}/remote")
    assert_works(open_store(memory=0, disk="64MiB" if tier == "disk" else 0))


def test_locks_that_are_refused_as_on_smb(tmp_path, monkeypatch):
    def flock(fd, operation, real=fcntl.flock):
        try:
            real(fd, operation)
        except BlockingIOError:
            raise OSError(errno.EACCES, "Permission denied") from None

    monkeypatch.setattr(fcntl, "flock", flock)
    with locks.FileLock(tmp_path / "owner", create=True):
        assert locks.any_alive(tmp_path)


@pytest.mark.parametrize("shared", [0, 1 << 40], ids=["unbounded", "the host's"])
def test_shared_memory_beyond_the_containers_limit(open_store, monkeypatch, shared):
    usage = shutil.disk_usage(arena.ROOT)._replace(total=shared, free=shared)
    monkeypatch.setattr(memory.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 8 << 20)
    assert open_store(memory="1GiB", disk=0)._runtime().memory.budget == 4 << 20


def test_an_sqlite_that_is_too_old_is_named_and_harms_no_ledger(open_store, monkeypatch, caplog):
    assert_works(open_store(memory=0))
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
        patch.setattr(database, "_check_library", database._check_library.__wrapped__)
        with open_store() as store:
            assert Engine(store).load(PROMPT) == 0
    assert "use one with 3.26 or later" in caplog.text
    assert Engine(open_store(memory=0)).load(PROMPT) == 32


def test_a_device_that_takes_one_thread_at_a_time(open_store, monkeypatch):
    """As Apple's does. The CPU stands in for it."""
    monkeypatch.setattr(portable, "_ONE_THREAD_AT_A_TIME", "cpu")
    monkeypatch.setattr(choice, "_suits_a_kernel", lambda _: False)
    engine = Engine(open_store())
    for start in (engine.cache.save, engine.cache.load):
        portable._turn.acquire()
        threading.Timer(0.05, portable._turn.release).start()
        assert start(PROMPT, range(32)).result(timeout=0) == len(PROMPT)
        assert not portable._turn.locked()
