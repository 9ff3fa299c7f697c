"""Host memory that is fast to copy, to read from disk into, and to send to a device."""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np

from kvkeep.arrays import Bytes, PinMemory

CHUNK = 16 << 20
"""Memory is backed, mapped and registered in steps of this size, as it comes into use."""

_HUGE_PAGE = 2 << 20
# The mmap module has only those that the machine which built Python knew.
_MAP_FIXED, _MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 14, 23, 25

_pinned: set["Region"] = set()  # kept until closed: no registration may outlive its mapping


class Region:
    """`size` bytes of the file `fd`, which it takes over, or of private memory.

    It is laid out for huge pages, which more than double what direct I/O gets from some drives.
    """

    def __init__(self, size: int, fd: int | None = None) -> None:
        self._fd = fd
        if fd is not None:
            weakref.finalize(self, os.close, fd).atexit = False
        flags = mmap.MAP_PRIVATE if fd is None else mmap.MAP_SHARED
        mapping = mmap.mmap(-1 if fd is None else fd, self.file_size(size), flags)
        whole = np.frombuffer(mapping, np.uint8)
        self._bytes = whole[-whole.ctypes.data % _HUGE_PAGE :][:size]
        if fd is not None:
            _map_again_at(self._bytes.ctypes.data, size, fd)
        self._locks = [threading.Lock() for _ in range(0, size, CHUNK)]
        self._prepared = [False] * len(self._locks)
        self._pin: PinMemory | None = None
        self._unpins: dict[int, Callable[[], None]] = {}

    @staticmethod
    def file_size(size: int) -> int:
        """A file needs room for the mapping to be aligned. The extra part is never backed."""
        return size + _HUGE_PAGE

    def __len__(self) -> int:
        return len(self._bytes)

    def view(self, start: int, size: int) -> Bytes:
        """Raises OSError if the memory cannot be had, where touching it would be a SIGBUS."""
        for chunk in range(start // CHUNK, -(-(start + size) // CHUNK)):
            if not self._prepared[chunk]:
                self._prepare(chunk)
        return self._bytes[start : start + size]

    def pin_with(self, pin: PinMemory) -> bool:
        """Registers each chunk at its next use. Returns whether that is news."""
        if self._pin is not None:
            return False
        self._pin = pin
        _pinned.add(self)
        for chunk, lock in enumerate(self._locks):
            with lock:
                self._prepared[chunk] = False
        return True

    def close(self) -> None:
        """The mapping itself goes with the last view of it, so a late reader cannot crash."""
        self._pin = None
        for chunk, lock in enumerate(self._locks):
            with lock:
                if unpin := self._unpins.pop(chunk, None):
                    unpin()
        _pinned.discard(self)

    def _prepare(self, chunk: int) -> None:
        with self._locks[chunk]:
            if self._prepared[chunk]:
                return
            start = chunk * CHUNK
            size = min(CHUNK, len(self) - start)
            if sys.platform == "linux":
                self._back(start, size)
            if (pin := self._pin) and chunk not in self._unpins:
                self._unpins[chunk] = pin(self._bytes.ctypes.data + start, size)
            self._prepared[chunk] = True

    def _back(self, start: int, size: int) -> None:
        if self._fd is None:
            self._advise(_MADV_HUGEPAGE, start, size)
        else:
            # Shared memory seldom gets huge pages by itself, but one small page can grow into one.
            for page in range(start, start + size, _HUGE_PAGE):
                os.posix_fallocate(self._fd, page, 1)
                self._advise(_MADV_POPULATE_WRITE, page, mmap.PAGESIZE)
            self._advise(_MADV_COLLAPSE, start, size)
            os.posix_fallocate(self._fd, start, size)
        self._advise(_MADV_POPULATE_WRITE, start, size)

    def _advise(self, advice: int, start: int, size: int) -> None:
        # Only speed depends on advice, so a kernel that refuses it is no fault. The mmap module's
        # own call would hold the GIL while the kernel zeroes pages.
        _libc.madvise(self._bytes.ctypes.data + start, size, advice)


def _map_again_at(address: int, size: int, fd: int) -> None:
    """Huge pages need address and file offset aligned alike, which the mmap module cannot ask."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(address, size, protection, flags, fd, 0) != address:
        raise OSError(ctypes.get_errno(), "cannot map the memory tier")


_libc = ctypes.CDLL(None, use_errno=True)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = [*_RANGE, ctypes.c_int]
_libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
