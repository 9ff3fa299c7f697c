"""Keeps a remote that frees no space by itself within its budget, with no lock and no leader."""

import random
import threading
from collections.abc import Iterable

from kvkeep.tiers.remote.backend import Listed

_SWEEPS_A_BUDGET = 16


class Budget:
    """Each process sweeps whenever it has uploaded a sixteenth of the budget.

    It starts counting at a random point, so that a fleet sweeps that often too, whatever its size.
    """

    def __init__(self, size: int) -> None:
        self._step = size / _SWEEPS_A_BUDGET
        self._kept = size - self._step
        self._until_sweep = random.SystemRandom().uniform(0, self._step)
        self._lock = threading.Lock()

    def spend(self, size: int) -> bool:
        """Says whether it is time to sweep."""
        with self._lock:
            self._until_sweep -= size
            due = self._until_sweep <= 0
            self._until_sweep %= self._step
        return due

    def excess(self, stored: Iterable[Listed]) -> list[str]:
        """The oldest names, which leave room for what is uploaded until the next sweep."""
        total, victims = 0, []
        for item in sorted(stored, key=lambda item: item.used, reverse=True):
            total += item.size
            if total > self._kept:
                victims.append(item.name)
        return victims
