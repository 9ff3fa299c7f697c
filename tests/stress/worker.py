"""One of the processes that use the store."""

import gc
import os
import random
import sys
import threading
import time
import traceback

import psutil

import kvkeep
from tests.stress.board import CHILD, MAIN, THREADS
from tests.stress.engine import Engine, Prompt
from tests.stress.watch import TICK, Watch

MEMORY, DISK = 2 << 20, 6 << 20
STEADY, REOPENER = VETERANS = (0, 1)
"""Seats that are never killed. One keeps a single store open, and one opens many."""
COMPRESSOR = 7

_SETTINGS = {
    2: {"memory": 0},
    3: {"remote": None},
    4: {"disk": 0},
    5: {"key": "stress" * 6},
    6: {"ttl": "5s"},
    COMPRESSOR: {"compress": True},
}


class Worker:
    def __init__(self, watch, folder, remote):
        self._watch, self._board, self._seat = watch, watch.board, watch.seat
        self._settings = {"dir": folder, "memory": MEMORY, "disk": DISK, "remote": remote}
        self._settings["write_limit"] = 0  # a day's allowance for so small a disk lasts seconds
        self._settings |= _SETTINGS.get(self._seat, {})

    def run(self):
        before = _held()
        while not self._board.run["over"]:
            with self._watch.timing(MAIN, "open"):
                store = kvkeep.Store(**self._settings)
            if self._seat in VETERANS:
                _touch_staging(store)
            self._use(store)
            if self._board.run["over"] or random.random() < 0.8:  # or else it is just dropped
                with self._watch.timing(MAIN, "close"):
                    store.close()
            del store
            self._check_released(before)
            self._watch.count(MAIN, "reopens")

    def _use(self, store):
        engines = [Engine(store, self._watch, row) for row in range(THREADS)]
        while not self._board.run["over"]:
            if calm := self._board.run["calm"]:
                self._rest(store, engines[0], calm)
                continue
            self._shift(store, engines)
            if random.random() < {STEADY: 0, REOPENER: 0.5}.get(self._seat, 0.1):
                return

    def _shift(self, store, engines):
        end = time.monotonic() + random.uniform(1, 4)

        def serve(engine):
            while time.monotonic() < end and not self._board.run["calm"]:
                engine.serve()

        threads = [threading.Thread(target=serve, args=(engine,)) for engine in engines]
        for thread in threads:
            thread.start()
        if self._seat in VETERANS or random.random() < 0.1:
            time.sleep(random.random() / 2)
            self._fork(store)
        for thread in threads:
            thread.join()

    def _fork(self, store):
        """While the other threads are in the middle of whatever they do."""
        with self._watch.timing(MAIN, "fork"):
            child = os.fork()
        if not child:
            run_and_exit(self._board, self._seat, CHILD, lambda watch: _visit(store, watch))
        if status := os.waitpid(child, 0)[1]:
            self._watch.fail("crashes", f"a forked child ended with status {status}")
        self._watch.count(MAIN, "forks")

    def _rest(self, store, engine, calm):
        """Every tier must work again, with nobody's help."""
        for _ in range(100):
            if not (lacking := self._tiers_that_fail(store, engine)):
                break
            time.sleep(0.2)
        else:
            self._watch.fail("not healed", f"nothing is stored in {lacking}")
        if self._seat in VETERANS:
            gc.collect()
        self._board.seats[self._seat] = calm, sys.getallocatedblocks()
        while self._board.run["calm"] == calm and not self._board.run["over"]:
            time.sleep(TICK)

    def _tiers_that_fail(self, store, engine):
        prompt = Prompt(random.getrandbits(62), 6)
        engine.save(prompt)
        with self._watch.timing(MAIN, "flush"):
            store.flush()
        held = engine.held(prompt)
        return [tier for tier in ("memory", "disk") if self._settings[tier] and not held[tier]]

    def _check_released(self, before):
        for _ in range(200):  # a thread may still be waiting for the remote
            if (now := _held()) == before:
                return
            time.sleep(2 * TICK)
        self._watch.fail("leaks", f"{now} after closing, and {before} before opening")


def run_and_exit(board, seat, row, task):
    """The whole life of a forked process."""
    try:
        task(Watch(board, seat, row))
    except BaseException:  # noqa: BLE001 - nothing may unwind into the parent's code
        board.fail(seat, row, "crashes", traceback.format_exc())
    finally:
        os._exit(0)


def _touch_staging(store):
    """Each area takes 16 MiB at its first use, which may come late and would pass for growth."""
    runtime = store._runtime()
    for staging in (runtime.write_staging, *(source.staging for source in runtime.sources)):
        staging.region.view(0, 1)


def _visit(store, watch):
    with watch.timing(CHILD, "open"):
        engine = Engine(store, watch, CHILD)
    for _ in range(3):
        engine.serve()
    with watch.timing(CHILD, "close"):
        store.close()


def _held():
    gc.collect()
    with open("/proc/self/maps") as maps:
        mapped = sum("/kvkeep-" in line for line in maps)
    fds = psutil.Process().num_fds()
    return {"threads": threading.active_count(), "descriptors": fds, "mappings": mapped}
