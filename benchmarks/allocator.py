"""A favour to the peers, whose buffers would otherwise fault in anew at every call."""

import ctypes

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from <malloc.h>


def keep_freed_memory() -> None:
    """Makes glibc reuse freed buffers, as tcmalloc and torch's pinned allocator do."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_MAX, 0)
