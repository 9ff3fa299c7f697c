"""What the hardware does with no cache in the way, in GB/s."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.contest import Round
from benchmarks.profiles import seconds
from benchmarks.report import number
from kvkeep import machine
from kvkeep.arrays import Bytes
from kvkeep.tiers.memory.region import Region

THREADS = min(machine.cores(), 8)
"""As many as kvkeep copies with. Peers and limits get the same."""

NEW_FILES = "direct writes to new files"

_PIECE = 64 << 10  # one layer of one block
_REQUEST = 8 << 20


class Memcpy:
    def __init__(self, size: int) -> None:
        self._source, self._target = (_huge_pages(size).reshape(-1, _PIECE) for _ in range(2))

    def rounds(self, size: int) -> dict[str, Round]:
        """Of `size` bytes at most."""
        return {"memcpy": partial(self.whole, size), "in pieces": partial(self.in_pieces, size)}

    def whole(self, size: int | None = None) -> dict[str, float]:
        """One copy a thread, for which libc bypasses the CPU's caches."""
        return self._copy(size, 1)

    def in_pieces(self, size: int | None = None) -> dict[str, float]:
        """Copies as long as a paged cache allows, which go through the CPU's caches."""
        return self._copy(size, -1)  # in reversed order, NumPy cannot merge the rows into one copy

    def _copy(self, size: int | None, order: int) -> dict[str, float]:
        target, source = (rows[: size and size // _PIECE] for rows in (self._target, self._source))
        shares = zip(_split(target), (rows[::order] for rows in _split(source)), strict=True)
        rate = _rate(source.size, THREADS, lambda share: np.copyto(*share), list(shares))
        return {"save": rate, "load": rate}


class Device:
    """Direct I/O on one file that is already allocated."""

    def __init__(self, size: int, path: Path) -> None:
        self._data, self._path = _huge_pages(size), path
        path.write_bytes(self._data.data)

    def rounds(self, size: int) -> dict[str, Round]:
        """Of `size` bytes at most."""
        return {f"device, {n} in flight": partial(self.round_trip, n, size) for n in (4, 16)}

    def rounds_with_new_files(self, size: int) -> dict[str, Round]:
        return self.rounds(size) | {NEW_FILES: partial(self.new_files, size)}

    def new_files(self, size: int) -> dict[str, float]:
        """No limit, but the most that a save can reach whose bytes end in new files."""
        with tempfile.TemporaryDirectory() as folder:

            def write(buffers: list[Bytes], offset: int) -> int:
                flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
                with open(os.open(f"{folder}/{offset}", flags), "wb") as file:
                    return os.writev(file.fileno(), buffers)

            return {"save": self._each_request(write, self._data[: size // _PIECE * _PIECE], 4)}

    def round_trip(self, in_flight: int, size: int | None = None) -> dict[str, float]:
        data = self._data[: size and size // _PIECE * _PIECE]
        fd = os.open(self._path, os.O_RDWR | os.O_DIRECT)
        try:
            os.fsync(fd)
            return {
                "save": self._each_request(partial(os.pwritev, fd), data, in_flight),
                "load": self._each_request(partial(os.preadv, fd), data, in_flight),
            }
        finally:
            os.close(fd)

    def _each_request(self, call: Callable[..., int], data: Bytes, in_flight: int) -> float:
        step = min(_REQUEST, len(data) // in_flight)

        def request(offset: int) -> None:
            buffer = data[offset:][:step]
            if call([buffer], offset) != len(buffer):
                raise OSError(f"a request to {self._path} was cut short")

        return _rate(len(data), in_flight, request, range(0, len(data), step))


def beside_new_files(own: float, figures: dict[str, float]) -> str:
    """The profile of `own`, with what `figures` say of new files."""
    profile = str(getattr(own, "profile", None) or "")
    if bare := figures.get(NEW_FILES):
        profile += f". With no copy, checksum or index, {NEW_FILES} reach {number(bare)} GB/s"
    return profile


def _huge_pages(size: int) -> Bytes:
    """Filled with noise, which no drive can compress."""
    data = Region(size).view(0, size)
    data.view(np.uint64)[:] = np.random.default_rng().bit_generator.random_raw(size // 8)
    return data


def _split(rows: Bytes) -> list[Bytes]:
    return np.array_split(rows, THREADS)


def _rate(size: int, threads: int, task: Callable[..., None], items: Iterable[object]) -> float:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(time.sleep, [0.002] * threads))  # starts them
        return size / 1e9 / seconds(lambda: list(pool.map(task, items)))
