"""Sees hangs, and errors that nobody else would, from inside a process."""

import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partialmethod

from tests.stress.board import MAIN

TICK = 0.05
HANG = 30.0
"""Seconds. A call may meet several deadlines in a row, of 2 to 5 s each."""


class Watch:
    """Its clock counts a thread's naps, so it slows with the machine and stops with the process."""

    def __init__(self, board, seat, row=MAIN):
        self.board, self.seat, self._row = board, seat, row
        self._calls, self._now, self._parent = {}, 0.0, os.getppid()
        self._logged = deque(maxlen=8)
        logging.getLogger("kvkeep").setLevel(logging.DEBUG)
        logging.getLogger("kvkeep").filters = [lambda r: self._logged.append(r.getMessage())]
        threading.Thread(target=self._tick, daemon=True).start()
        threading.excepthook = sys.unraisablehook = lambda info: self._crash(info.exc_value)
        logging.getLogger("concurrent.futures").filters = [lambda r: self._crash(r.exc_info[1])]
        Future.set_exception = partialmethod(_set_exception, self._crash)

    def count(self, row, name, amount=1):
        self.board.counts[name][self.seat, row] += amount

    def fail(self, kind, details, amount=1):
        story = "\n  ".join([details, "Its last log messages:", *self._logged.copy()])
        self.board.fail(self.seat, self._row, kind, story, amount)

    @contextmanager
    def timing(self, row, call):
        self._calls[row] = call, self._now
        try:
            yield
        finally:
            waits = self.board.waits[call]
            waits[self.seat, row] = max(waits[self.seat, row], self._now - self._calls.pop(row)[1])
            self.count(row, "calls")

    def _tick(self):
        while os.getppid() == self._parent:
            time.sleep(TICK)
            self._now += TICK
            self.count(self._row, "ticks")
            for call, began in list(self._calls.values()):
                if self._now - began > HANG:
                    self.fail("hangs", f"{call} has not returned\n{_stacks()}")
                    os._exit(0)
        os._exit(0)

    def _crash(self, error):
        self.fail("crashes", "".join(traceback.format_exception(error)))


def _set_exception(future, crash, error, original=Future.set_exception):
    """Background work hands its errors to futures, most of which nobody reads."""
    if not isinstance(error, OSError | CancelledError):
        crash(error)
    original(future, error)


def _stacks():
    frames = sys._current_frames().values()
    return "\n".join({"".join(traceback.format_stack(frame, limit=6)) for frame in frames})
