"""The run's processes. Each is forked from this one, which has imported torch already."""

import os
import signal
from collections import Counter
from contextlib import suppress

from tests.stress.board import MAIN
from tests.stress.worker import run_and_exit

_FROZEN = 2000  # polls in which a process that is not stopped showed no life at all


class Crew:
    def __init__(self, board):
        self._board, self.pids, self.stopped = board, {}, set()
        self._silence, self._ticks = Counter(), {}

    def start(self, seat, task):
        self._board.seats[seat], self._silence[seat] = 0, 0
        if not (pid := os.fork()):
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            run_and_exit(self._board, seat, MAIN, task)
        os.setpgid(pid, pid)  # so that a kill takes its forked child too
        self.pids[seat] = pid

    def kill(self, seat):
        pid = self.pids.pop(seat)
        os.killpg(pid, signal.SIGKILL)
        self._ended(seat, os.waitpid(pid, 0)[1], -signal.SIGKILL)

    def stop(self, seat):
        os.kill(self.pids[seat], signal.SIGSTOP)
        self.stopped.add(seat)

    def resume(self, seat):
        if seat in self.stopped:
            self.stopped.remove(seat)
            os.kill(self.pids[seat], signal.SIGCONT)

    def poll(self):
        for seat, pid in list(self.pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._ended(seat, status, 0)
                del self.pids[seat]
            elif self._is_frozen(seat):
                self._board.fail(seat, MAIN, "hangs", "no thread of the process runs")
                self.kill(seat)

    def close(self):
        for seat in list(self.pids):
            with suppress(ProcessLookupError):
                self.kill(seat)

    def _is_frozen(self, seat):
        ticks = self._board.counts["ticks"][seat, MAIN]
        alive = seat in self.stopped or ticks != self._ticks.get(seat)
        self._ticks[seat], self._silence[seat] = ticks, 0 if alive else self._silence[seat] + 1
        return self._silence[seat] > _FROZEN

    def _ended(self, seat, status, expected):
        self.stopped.discard(seat)
        if (code := os.waitstatus_to_exitcode(status)) not in (0, expected):
            self._board.fail(seat, MAIN, "crashes", f"the process ended with status {code}")
