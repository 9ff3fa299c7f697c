"""How fast a disk or a link has lately been, in one direction."""

import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_LARGE = 1 << 20  # bytes; the time of a smaller transfer is mostly latency
_FEWEST, _MOST = 8, 64  # transfers to judge by


class Throughput:
    """Transfers that overlap share each second evenly, and idle time counts for none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._under_way, self._since = 0, 0.0
        self._share = 0.0
        """The seconds that a transfer would have been charged, had it always been under way."""
        self._costs: deque[float] = deque(maxlen=_MOST)

    @property
    def seconds_a_byte(self) -> float | None:
        """A median, so that a stall changes nothing. None until there is enough to go by."""
        with self._lock:
            return statistics.median(self._costs) if len(self._costs) >= _FEWEST else None

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        """Around the I/O alone. One that raises says nothing of the speed."""
        before = self._count(+1)
        try:
            yield
        finally:
            charged = self._count(-1) - before
        if size >= _LARGE:
            with self._lock:
                self._costs.append(charged / size)

    def _count(self, change: int) -> float:
        with self._lock:
            now = time.perf_counter()
            if self._under_way:
                self._share += (now - self._since) / self._under_way
            self._under_way, self._since = self._under_way + change, now
            return self._share
