"""Deletes entries whose time to live is over. Lookups pass them over from that moment anyway."""

import threading
from collections.abc import Sequence

from kvkeep.tiers.tier import Tier

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.5, 60.0  # seconds


class Expiry:
    def __init__(self, tiers: Sequence[Tier], ttl: float) -> None:
        self._tiers, self._period = tiers, min(max(ttl / 10, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvkeep-expire", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=3)

    def _run(self) -> None:
        while True:
            busy = [tier.expire() for tier in self._tiers]
            if self._stopping.wait(0 if any(busy) else self._period):
                return
