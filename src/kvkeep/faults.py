"""A fault is a miss: the place where errors from the machine stop."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kvkeep.metrics.recorder import Recorder
from kvkeep.metrics.series import Counter

log = logging.getLogger("kvkeep")


class Faults:
    """Warns of the first fault of each kind, and keeps the repeats to the debug log."""

    def __init__(self, metrics: Recorder) -> None:
        self.metrics = metrics
        self._seen: set[str] = set()

    def report(self, what: str, cause: object) -> None:
        """`what` is a fixed phrase, since up to any semicolon it is also a metric's label."""
        self.metrics.count(Counter.FAULTS, 1, what.partition(";")[0])
        level = logging.DEBUG if what in self._seen else logging.WARNING
        self._seen.add(what)
        log.log(level, "kvkeep: %s: %s", what, cause)

    @contextmanager
    def tolerated(self, what: str) -> Iterator[None]:
        """Reports an `OSError` from the block, and carries on after it."""
        try:
            yield
        except OSError as error:
            self.report(what, error)
