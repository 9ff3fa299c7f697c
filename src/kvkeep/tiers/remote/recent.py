"""A bounded memory of what a process has lately learned about a remote."""

import threading
import time
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MOST = 1 << 17


class Recent(Generic[K, V]):
    """Two generations of items. Each is kept for about `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._generation, self._lock = seconds / 2, threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}
        self._born = time.monotonic()

    def add(self, items: Mapping[K, V]) -> None:
        with self._lock:
            self._age()
            self._new.update(items)

    def get(self, keys: Iterable[K]) -> list[V | None]:
        with self._lock:
            self._age()
            return [self._new.get(key) or self._old.get(key) for key in keys]

    def _age(self) -> None:
        age = time.monotonic() - self._born
        if age > 2 * self._generation:
            self.clear()
        elif age > self._generation or len(self._new) > _MOST:
            self._old, self._new = self._new, {}
            self._born += min(age, self._generation)
