"""What the hardware does with no cache in the way, in GB/s."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.profiles import seconds
from benchmarks.workload import THREADS
from kvkeep.arrays import Bytes
from kvkeep.tiers.region import Region

_PIECE = 64 << 10  # one layer of one block
_REQUEST = 8 << 20


class Memcpy:
    def __init__(self, size: int) -> None:
        self._source, self._target = (_huge_pages(size).reshape(-1, _PIECE) for _ in range(2))
        self._shares = list(zip(*map(_split, (self._target, self._source)), strict=True))

    def whole(self) -> dict[str, float]:
        """One copy a thread, for which libc bypasses the CPU's caches."""
        return self._copy(self._shares)

    def in_pieces(self) -> dict[str, float]:
        """Copies as long as a paged cache allows, which go through the CPU's caches."""
        # In reversed order, NumPy cannot merge the rows into one copy.
        return self._copy([(target, source[::-1]) for target, source in self._shares])

    def _copy(self, shares: list[tuple[Bytes, Bytes]]) -> dict[str, float]:
        rate = _rate(self._source.size, THREADS, lambda share: np.copyto(*share), shares)
        return {"save": rate, "load": rate}


class Device:
    """Direct I/O on one file that is already allocated."""

    def __init__(self, size: int, path: Path) -> None:
        self._data, self._path = _huge_pages(size), path
        path.write_bytes(self._data.data)

    def round_trip(self, in_flight: int) -> dict[str, float]:
        fd = os.open(self._path, os.O_RDWR | os.O_DIRECT)
        try:
            os.fsync(fd)
            return {
                "save": self._each_request(os.pwritev, fd, in_flight),
                "load": self._each_request(os.preadv, fd, in_flight),
            }
        finally:
            os.close(fd)

    def _each_request(self, call: Callable[..., int], fd: int, in_flight: int) -> float:
        def request(offset: int) -> None:
            buffer = self._data[offset:][:_REQUEST]
            if call(fd, [buffer], offset) != len(buffer):
                raise OSError(f"a request to {self._path} was cut short")

        return _rate(len(self._data), in_flight, request, range(0, len(self._data), _REQUEST))


def _huge_pages(size: int) -> Bytes:
    """Filled with noise, which no drive can compress."""
    data = Region(size).view(0, size)
    data.view(np.uint64)[:] = np.random.default_rng().bit_generator.random_raw(size // 8)
    return data


def _split(rows: Bytes) -> list[Bytes]:
    return np.array_split(rows, THREADS)


def _rate(size: int, threads: int, task: Callable[..., None], items: Iterable[object]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        return size / 1e9 / seconds(lambda: list(pool.map(task, items)))
