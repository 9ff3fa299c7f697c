"""Moves what this process has recorded into the store's journal, about once a second."""

import threading

from kvkeep.faults import Faults
from kvkeep.tiers.records.journal import Journal

_PERIOD = 1.0  # seconds


class Reporter:
    def __init__(self, journal: Journal, faults: Faults) -> None:
        self._journal, self._faults = journal, faults
        self._writing, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvkeep-report", daemon=True)
        self._thread.start()

    def report(self) -> None:
        metrics = self._faults.metrics
        if self._writing.acquire(timeout=_PERIOD):
            try:
                if batch := metrics.take():
                    self._journal.write(batch)
            except OSError as error:
                metrics.put_back(batch)
                self._faults.report("cannot record metrics", error)
            finally:
                self._writing.release()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(3 * _PERIOD)

    def _run(self) -> None:
        while not self._stopping.wait(_PERIOD):
            self.report()
        self.report()
