"""Names for the NumPy arrays that pass between layers."""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Keys = NDArray[np.int64]
"""One 128-bit key a row, as two little-endian halves."""

PinMemory = Callable[[int, int], Callable[[], None]]
"""Registers host memory (address, size) with a device, and returns the call that undoes it."""

KEY_BYTES = 16
FAMILY_BYTES = 4
"""The namespaces of one model's shards and groups start alike for this long."""

# Masks are searched as bytes, which takes a tenth of the time of the few NumPy calls that would do.
_TRUE = re.compile(b"\1+")


def as_keys(raw: bytes) -> Keys:
    return np.frombuffer(raw, "<i8").reshape(-1, 2)


def first_half(key: bytes) -> int:
    """What indexes know a block by."""
    return int.from_bytes(key[: KEY_BYTES // 2], "little", signed=True)


def stretches(mask: Mask) -> list[range]:
    """The maximal ranges in which `mask` is true."""
    return [range(*found.span()) for found in _TRUE.finditer(mask.tobytes())]


def leading(mask: Mask) -> int:
    """How many elements are true before the first false one."""
    return len(mask.tobytes().partition(b"\0")[0])
