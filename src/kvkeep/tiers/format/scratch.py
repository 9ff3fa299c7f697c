"""Buffers that a thread uses again and again, since first touch is far slower than a copy."""

import threading

import numpy as np

from kvkeep.arrays import Bytes
from kvkeep.tiers.entry import PAGE

_own = threading.local()


def scratch(purpose: str, size: int) -> Bytes:
    """Page-aligned, and valid until this thread next asks for the same `purpose`."""
    spare: Bytes | None = getattr(_own, purpose, None)
    if spare is None or len(spare) < size + PAGE:
        spare = np.empty(size + PAGE, np.uint8)
        setattr(_own, purpose, spare)
    return spare[-spare.ctypes.data % PAGE :][:size]
