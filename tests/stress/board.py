"""What the processes of a run share: its phase, and counts that outlive a kill."""

import mmap
import sys

import numpy as np

PROCESSES, THREADS = 8, 3
COMMAND, AUDITOR = PROCESSES, PROCESSES + 1
SEATS = PROCESSES + 2
MAIN, CHILD = THREADS, THREADS + 1
"""The rows of a seat, after those of its threads."""

TIERS = ("memory", "disk", "remote")
FAILURES = ("wrong bytes", "hangs", "crashes", "leaks", "not healed")
CALLS = ("lookup", "load", "save", "pin", "open", "flush", "close", "fork", "command")
_COUNTS = (*FAILURES, *TIERS, "requests", "loads", "bytes", "forks", "reopens", "calls", "ticks")


class Board:
    """Each row has one writer, so there is no lock for a stopped or killed process to keep."""

    def __init__(self):
        self.counts = _shared((SEATS, CHILD + 1), _COUNTS)
        self.waits = _shared((SEATS, CHILD + 1), CALLS)
        self.seats = _shared((SEATS,), ("resting", "objects"))
        self.run = _shared((1,), ("calm", "over"))[0]
        """`calm` is the number of the round that has ended, or 0 during one."""

    def total(self, name):
        return int(self.counts[name].sum())

    def fail(self, seat, row, kind, details, amount=1):
        self.counts[kind][seat, row] += amount
        print(f"FAILED in seat {seat}, {kind}: {details}", file=sys.stderr, flush=True)


def _shared(shape, names):
    dtype = np.dtype([(name, float) for name in names])
    return np.ndarray(shape, dtype, mmap.mmap(-1, dtype.itemsize * int(np.prod(shape))))
