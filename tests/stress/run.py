"""A run: rounds of faults, each followed by a calm in which the store is audited."""

import gc
import time
from functools import partial
from unittest import mock

import numpy as np
import psutil
import torch

import kvkeep
from kvkeep.tiers.entry import PAGE
from tests.stress import engine
from tests.stress.audit import audit, left_behind
from tests.stress.board import AUDITOR, FAILURES, MAIN, PROCESSES, Board
from tests.stress.crew import Crew
from tests.stress.faults import Faults
from tests.stress.summary import Sample, growth
from tests.stress.worker import COMPRESSOR, VETERANS, Worker

_ROUND, _STEP = 15.0, 0.02  # seconds


class Run:
    def __init__(self, site, seed):
        self._site, self.board = site, Board()
        self._crew = Crew(self.board)
        self.faults = Faults(site, self._crew, self.board, seed)
        self.samples = []

    @property
    def failed(self):
        return any(map(self.board.total, FAILURES))

    def play(self, seconds, after_round):
        """Ends early after a round with a failure."""
        _preload()
        began = time.monotonic()
        try:
            while not self.failed and (left := began + seconds - time.monotonic()) > 0:
                self._storm(min(_ROUND, seconds, max(left, _ROUND / 2)))
                self._calm()
                self.samples.append(self._sample(time.monotonic() - began))
                after_round(self)
            self._finish()
        finally:
            self._crew.close()

    def _storm(self, seconds):
        self.board.run["calm"] = 0
        while not self.board.total("requests"):
            self._step()
        deck, lasting = self.faults.deal(every_kind=not self.samples), []
        due = list(time.monotonic() + np.linspace(seconds, 0, len(deck)))
        while (deck or lasting) and not self.failed:
            if deck and time.monotonic() >= due[len(deck) - 1]:
                lasting += filter(None, [deck.pop()()])
            lasting = [fault for fault in lasting if next(fault, True) is None]
            self._step()

    def _calm(self):
        self.board.run["calm"] = number = len(self.samples) + 1
        while not self.failed and (self.board.seats["resting"][:PROCESSES] != number).any():
            self._step()
        if not self.failed:
            self._crew.start(AUDITOR, partial(audit, self._site, self.faults.ledger_was_damaged))
            while AUDITOR in self._crew.pids:
                self._step()

    def _finish(self):
        self.board.run["over"] = 1
        while self._crew.pids and not self.failed:
            self._step()
        if not self.failed:
            for problem in [*growth(self.samples), *left_behind(self._site)]:
                self.board.fail(AUDITOR, MAIN, "leaks", problem)

    def _step(self):
        time.sleep(_STEP)
        self._crew.poll()
        for seat in range(0 if self.board.run["over"] else PROCESSES):
            if seat not in self._crew.pids:
                self._crew.start(seat, self._work)

    def _work(self, watch):
        # Small, so that a prompt has many. Compression needs more than a page to save one.
        size = PAGE * (4 if watch.seat == COMPRESSOR else 1)
        mock.patch("kvkeep.cache.packing.ENTRY_BYTES", size).start()
        Worker(watch, self._site.store, self._site.remote).run()

    def _sample(self, seconds):
        veterans = [psutil.Process(self._crew.pids[seat]) for seat in VETERANS]
        return Sample(
            seconds,
            [(info := process.memory_info()).rss - info.shared for process in veterans],
            [int(self.board.seats["objects"][seat]) for seat in VETERANS],
            [process.num_fds() for process in veterans],
            [process.num_threads() for process in veterans],
        )


def _preload():
    """Pays for imports and kernels once, so that a new process is at work within moments."""
    torch.set_num_threads(1)  # its own threads do not survive a fork
    engine.count_entries()
    with kvkeep.Store(memory=0, disk=0, key="preload" * 5) as store:
        for name in engine.MODELS:
            engine.bind(store, name, np.zeros((2, engine.BLOCKS, engine.LAYER_BYTES), np.uint8))
    gc.freeze()
