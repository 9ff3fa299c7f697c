"""Lossless compression of KV: its even bytes, then its odd bytes, each as a Zstandard frame.

The odd bytes of 16-bit floats are sign and exponent, which take few values, and the even ones are
noise. Apart, the former compress nearly threefold, and Zstandard passes quickly over the latter.
"""

import numpy as np
import zstandard

from kvkeep.arrays import Bytes
from kvkeep.tiers.format.scratch import scratch

_WINDOW_LOG = 17
# KV has few repeats, so a search for them costs both speed and size. This leaves Huffman coding.
_HARDLY_SEARCH = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=_WINDOW_LOG, hash_log=6, min_match=7
)
_WORTHWHILE = 15 / 16  # of the plain size; any more does not repay decompressing


def compress(data: Bytes, grain: int) -> Bytes:
    """Scratch, with zeros up to a multiple of `grain`; or `data` itself, if it hardly shrinks."""
    compressor = zstandard.ZstdCompressor(compression_params=_HARDLY_SEARCH)
    words, plane = data.view("<u2"), scratch("planes", len(data) // 2)
    stored, end = scratch("compressed", len(data)), 0
    for shift in (0, 8):
        np.right_shift(words, shift, out=plane, casting="unsafe")
        frame = compressor.stream_reader(plane.data, size=len(plane))
        while end < len(stored) and (more := frame.readinto(stored[end:].data)):
            end += more
    if (size := end + -end % grain) > _WORTHWHILE * len(data):
        return data
    stored[end:size] = 0
    return stored[:size]


def decompress(stored: Bytes, data: Bytes) -> bool:
    """Fills `data`, which may begin with `stored`. Says False for some damage, but not for all.

    Whatever the frames claim, it produces no more than `data` holds.
    """
    planes = scratch("planes", len(data))
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)
    try:
        frames = decompressor.stream_reader(stored.data, read_across_frames=True)
        if frames.readinto(planes.data) < len(planes):
            return False
    except zstandard.ZstdError:
        return False
    (even, odd), words = planes.reshape(2, -1), data.view("<u2")
    np.left_shift(odd, 8, out=words, dtype=words.dtype)
    words |= even
    return True
