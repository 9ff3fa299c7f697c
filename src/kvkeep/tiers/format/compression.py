"""Whether a tier compresses: by default, while that saves it more time than it costs."""

import itertools
import logging
import statistics
import threading
import time
from collections import deque
from typing import NamedTuple

from kvkeep import machine
from kvkeep.arrays import Bytes
from kvkeep.tiers.entry import PAGE
from kvkeep.tiers.format import codec
from kvkeep.tiers.format.scratch import scratch
from kvkeep.tiers.format.throughput import Throughput

log = logging.getLogger("kvkeep")

_MOST_CORES = 4  # the others are the engine's
_SAMPLE_BYTES = 512 << 10
_TRIAL_EVERY = 64  # entries
_FEWEST_TRIALS, _MOST_TRIALS = 5, 9
# Time saved over time spent, as if the codec and the device took turns. As they mostly overlap,
# compression still gains at the lower figure, and the gap keeps the choice from flapping.
_START, _STOP = 1.0, 0.5


class Trial(NamedTuple):
    """The bytes that one core's second saves, on a sample."""

    compressing: float
    decompressing: float

    @classmethod
    def on(cls, sample: Bytes) -> "Trial":
        began = time.perf_counter()
        stored = codec.compress(sample, PAGE)
        halfway, saved = time.perf_counter(), len(sample) - len(stored)
        codec.decompress(stored, scratch("trial", len(sample)))
        return cls(saved / (halfway - began), saved / (time.perf_counter() - halfway))


def share_of_a_core(data: Bytes) -> float:
    """What a thread gets now, over the time that it takes to compress `data`."""
    began, used = time.perf_counter(), time.thread_time()
    codec.compress(data, PAGE)
    return min((time.thread_time() - used) / (time.perf_counter() - began), 1)


class Compression:
    """The tier times its I/O with `writes` and `reads`, and passes what it stores to `shrink`."""

    def __init__(self, tier: str, setting: bool | None) -> None:
        """A `setting` of None leaves the choice to measurement."""
        self.writes, self.reads = Throughput(), Throughput()
        self._tier, self._automatic, self._on = tier, setting is None, bool(setting)
        self._cores = min(machine.cores(), _MOST_CORES)
        self._turns, self._choosing = threading.Semaphore(self._cores), threading.Lock()
        self._trials: deque[Trial] = deque(maxlen=_MOST_TRIALS)
        self._entries = itertools.count()

    def shrink(self, data: Bytes, grain: int) -> Bytes:
        """What to store: `data` itself, or this thread's scratch of a multiple of `grain` bytes."""
        if self._automatic and len(data) >= _SAMPLE_BYTES:
            self._reconsider(data)
        if not self._on:
            return data
        with self._turns:
            return codec.compress(data, grain)

    def _reconsider(self, data: Bytes) -> None:
        if self.writes.seconds_a_byte is None or not self._choosing.acquire(blocking=False):
            return
        try:
            if len(self._trials) < _FEWEST_TRIALS or next(self._entries) % _TRIAL_EVERY == 0:
                self._trials.append(self._try(data))
            if len(self._trials) >= _FEWEST_TRIALS:
                usual = Trial(*map(statistics.median, zip(*self._trials, strict=True)))
                if (on := self._gain(usual) > (_STOP if self._on else _START)) != self._on:
                    self._on, verb = on, "starts" if on else "stops"
                    log.info("kvkeep: the %s tier %s compressing", self._tier, verb)
        finally:
            self._choosing.release()

    def _try(self, data: Bytes) -> Trial:
        with self._turns:
            trial = Trial.on(data[:_SAMPLE_BYTES])
            # Busy cores make a link look slow, and a sample is over too soon to wait for them.
            share = share_of_a_core(data) if self._gain(trial) > _STOP else 1
        return Trial(trial.compressing * share, trial.decompressing * share)

    def _gain(self, trial: Trial) -> float:
        """The lesser of the two directions': a faster save is worth no slower load."""
        costs = self.writes.seconds_a_byte, self.reads.seconds_a_byte
        gains = (saved * cost for saved, cost in zip(trial, costs, strict=True) if cost is not None)
        return self._cores * min(gains)
