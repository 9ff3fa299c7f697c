"""What goes wrong under any cache. Each engine's tests run these through that engine.

A subclass has the fixture `start`, which starts an engine on the `KVKEEP_*` settings. An engine has
a `store`, `close()`, and `hit(prompt)`, which checks all the KV that it uses and returns the number
of tokens that it reused.
"""

import errno
import logging
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from kvkeep.cache.background.pacer import Pacer
from kvkeep.cache.job import Lane
from kvkeep.inspection import snapshot_of
from kvkeep.metrics.series import Counter
from kvkeep.policy import pace
from kvkeep.tiers.format import files


def prompt(seed, tokens=300):
    return random.Random(seed).choices(range(10, 256), k=tokens)


PROMPT, HIT = prompt(0), 288


def served(engine, *prompts):
    """The tokens that each prompt reused, once those before it were saved."""
    hits = []
    for tokens in prompts:
        hits.append(engine.hit(tokens))
        engine.store.flush()
    return hits


def entries():
    return set(Path(os.environ["KVKEEP_DIR"]).rglob("*.kv"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)


def failing(error):
    def fail(*_):
        raise error

    return fail


class Scenarios:
    @pytest.fixture(autouse=True)
    def _disk_only(self, _isolated_settings, monkeypatch):
        monkeypatch.setenv("KVKEEP_MEMORY", "0")

    @pytest.fixture
    def warnings(self, caplog, monkeypatch):
        """kvkeep's own, wherever the engine has sent its log."""
        log = logging.getLogger("kvkeep")
        monkeypatch.setattr(log, "handlers", [caplog.handler])
        monkeypatch.setattr(log, "propagate", False)
        return lambda word: [r for r in caplog.records if word in r.getMessage()]

    def test_a_restart_finds_everything_on_disk(self, start):
        first = start()
        assert [first.hit(PROMPT), first.hit(prompt(1))] == [0, 0]
        first.close()
        assert served(start(), PROMPT, prompt(1)) == [HIT, HIT]

    @pytest.mark.parametrize(
        "harm",
        [flip_a_bit, lambda path: os.truncate(path, 100), Path.unlink],
        ids=["one flipped bit", "cut short", "gone"],
    )
    def test_the_part_before_a_harmed_file_is_served_and_the_rest_repaired(self, start, harm):
        engine = start()
        served(engine, PROMPT[:161])
        head = entries()
        served(engine, PROMPT)
        for path in entries() - head:
            harm(path)
        assert served(engine, PROMPT, PROMPT) == [160, HIT]

    def test_a_save_that_fails_half_way_is_a_miss(self, start, monkeypatch):
        def half(lane, pieces):
            for piece in pieces:
                piece.rows[:] = 0xFF
            raise RuntimeError("device fault")

        engine = start()
        with monkeypatch.context() as patch:
            patch.setattr(Lane, "gather", half)
            assert served(engine, PROMPT) == [0]
        assert served(engine, PROMPT, PROMPT) == [0, HIT]

    def test_an_entry_that_never_loads_is_not_retried_for_ever(self, start, monkeypatch):
        engine = start()
        served(engine, PROMPT)
        with monkeypatch.context() as patch:
            patch.setattr(Lane, "scatter", failing(RuntimeError("device fault")))
            assert served(engine, PROMPT) == [0]
        assert served(engine, PROMPT) == [HIT]

    @pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
    def test_a_disk_that_takes_no_writes_costs_one_warning_and_saving_resumes(
        self, start, code, monkeypatch, warnings
    ):
        engine = start()
        served(engine, PROMPT)
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", failing(OSError(code, os.strerror(code))))
            assert served(engine, prompt(1), prompt(1), PROMPT) == [0, 0, HIT]
        assert len(warnings(os.strerror(code))) == 1
        assert served(engine, prompt(1), prompt(1)) == [0, HIT]

    def test_a_replica_that_is_killed_while_it_writes_harms_no_other(self, start):
        def write_and_die(fd, buffers, offset, write=os.pwritev):
            write(fd, buffers[:1], offset)
            os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            try:
                signal.alarm(60)
                torch.set_num_threads(1)  # OpenMP's threads are not forked
                os.pwritev = write_and_die
                served(start(), PROMPT)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert served(start(), PROMPT, PROMPT) == [0, HIT]

    def test_a_disk_that_is_slower_than_recomputing_is_bypassed(self, start, monkeypatch):
        def read_file(*args, read=files.read_file):
            reads.append(args[0])
            fast_again.wait()
            return read(*args)

        monkeypatch.delenv("KVKEEP_WAIT")
        engine, reads, fast_again = start(), [], threading.Event()
        served(engine, PROMPT)
        monkeypatch.setattr(Pacer, "recompute_seconds", lambda *_: 0.001)
        # vLLM's scheduler learns from its worker through the journal: here, at once.
        monkeypatch.setattr(Pacer, "_later", lambda _, task: task())
        monkeypatch.setattr("kvkeep.cache.background.pacer._FRESH", 0)
        monkeypatch.setattr(pace, "_SHORTEST_REST", 300)
        monkeypatch.setattr(files, "read_file", read_file)
        try:
            assert served(engine, PROMPT, PROMPT, PROMPT) == [0, 0, 0]
        finally:
            fast_again.set()
        assert reads
        assert served(engine, PROMPT) == [0]

    def test_a_remote_that_dies_is_left_out_and_used_again(self, start, monkeypatch, tmp_path):
        shared, away = tmp_path / "shared", tmp_path / "away"
        monkeypatch.setenv("KVKEEP_REMOTE", f"{shared.as_uri()}?timeout=20s")
        served(start(), PROMPT)
        monkeypatch.setenv("KVKEEP_DIR", str(tmp_path / "another machine"))
        engine = start()
        shared.rename(away)
        shared.touch()
        assert served(engine, prompt(1), prompt(1)) == [0, HIT]
        shared.unlink()
        away.rename(shared)
        deadline = time.monotonic() + 60
        while not engine.store._runtime().remote.link.up and time.monotonic() < deadline:
            time.sleep(0.05)
        assert served(engine, PROMPT) == [HIT]

    def test_a_containers_shared_memory_gives_a_smaller_tier_and_the_remedy(
        self, start, monkeypatch, warnings
    ):
        usage = shutil.disk_usage("/")._replace(total=64 << 20, free=64 << 20)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        monkeypatch.setenv("KVKEEP_MEMORY", "2GiB")
        monkeypatch.setenv("KVKEEP_DISK", "0")
        assert served(start(), PROMPT, PROMPT) == [0, HIT]
        assert warnings("--shm-size")

    def test_replicas_share_one_budget_and_a_longer_prompt_keeps_its_head(
        self, start, monkeypatch, tmp_path
    ):
        served(start(), PROMPT)
        budget = 2 * sum(path.stat().st_size for path in entries())
        monkeypatch.setenv("KVKEEP_DIR", str(tmp_path / "small"))
        monkeypatch.setenv("KVKEEP_DISK", f"{budget}B")
        replicas = [start() for _ in range(3)]
        for seed, replica in enumerate(replicas):
            served(replica, prompt(seed, 900))
            assert sum(path.stat().st_size for path in entries()) <= budget
        assert HIT // 2 <= replicas[0].hit(prompt(2, 900)) <= 2 * HIT

    def test_nothing_listens_and_no_file_has_the_prompt_or_is_for_others(self, start):
        def listening():
            own = psutil.Process().net_connections()
            return {each.laddr for each in own if each.status == psutil.CONN_LISTEN}

        before, engine = listening(), start()
        served(engine, PROMPT, PROMPT)
        assert listening() == before
        engine.close()
        folder, part = Path(os.environ["KVKEEP_DIR"]), PROMPT[:8]
        forms = [str(part)[:-1].encode(), *(np.array(part, t).tobytes() for t in ("<u4", "<u8"))]
        assert not folder.stat().st_mode & 0o077
        for path in filter(Path.is_file, folder.rglob("*")):
            assert not any(form in path.read_bytes() for form in forms)


class WholeEngineScenarios(Scenarios):
    """For an engine that also counts its requests, and whose `start` takes one of its `hybrids`."""

    def test_a_lookup_that_hit_and_then_failed_to_load_counts_as_a_miss(self, start):
        engine = start()
        served(engine, PROMPT)
        for path in entries():
            flip_a_bit(path)
        assert served(engine, PROMPT) == [0]
        engine.close()
        figures = snapshot_of(Path(os.environ["KVKEEP_DIR"]))
        assert figures.total(Counter.MISSES) == figures.total(Counter.PREFILLS) == 2
        assert figures.total(Counter.RESTORED_TOKENS) == 0

    @pytest.mark.parametrize("beside", ["window", "state"])
    @pytest.mark.parametrize("lost", [0, 1])
    def test_a_hybrid_misses_without_one_of_its_groups(self, start, beside, lost):
        engine = start(self.hybrids[beside])
        served(engine, PROMPT)
        groups = {path: files.read_entry(path).namespace for path in entries()}
        names = sorted(set(groups.values()))
        assert len(names) == 2
        for path in (path for path, name in groups.items() if name == names[lost]):
            path.unlink()
        assert served(engine, PROMPT, PROMPT) == [0, HIT]
