"""Looks after a runtime: mends its tiers after faults, and closes it when nobody else does."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize

from kvkeep.cache.runtime import Runtime

_PERIOD = 1.0  # seconds


class Caretaker:
    def __init__(self, open_runtime: Callable[[], Runtime], user: object) -> None:
        """The runtime is closed at exit, or soon after `user` is gone."""
        self._open, self._user = open_runtime, weakref.ref(user)
        self.runtime = open_runtime()
        self._closing, self._ended = threading.Lock(), threading.Event()
        # Unlike `atexit`, this also runs when a multiprocessing worker ends.
        self._at_exit = Finalize(None, self.close, exitpriority=0)
        self._thread = threading.Thread(target=self._run, name="kvkeep-mend", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._ended.is_set()

    def close(self) -> None:
        with self._closing:
            if not self.closed:
                self._ended.set()
                if self._thread is not threading.current_thread():
                    self._thread.join(5 * _PERIOD)  # it may be stuck on a disk
                self.runtime.close()
        self._at_exit.cancel()

    def _run(self) -> None:
        # A finalizer could not close it: those run on any thread, even one that holds its locks.
        while not self._ended.wait(_PERIOD):
            if self._user() is None:
                self.close()
            else:
                with suppress(OSError, ValueError):  # the folder is out of reach for now
                    self._renew_if_deleted()
                self.runtime.mend()

    def _renew_if_deleted(self) -> None:
        """As a whole, so that no copy under way can take one arena's slot for another's."""
        if (old := self.runtime).memory.leave_if_deleted():
            self.runtime = self._open()
            self._ended.wait(_PERIOD)  # for the calls that have just been given the old one
            old.close()
