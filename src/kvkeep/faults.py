"""A fault is a miss: the place where errors from the machine stop."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("kvkeep")


class Faults:
    """Warns of the first fault of each kind, and keeps the repeats to the debug log."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def report(self, what: str, cause: object) -> None:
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
