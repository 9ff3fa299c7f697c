"""Signposts: small notes, named by a block's key, that list the entries around that block.

Blocks are too many to give each an object, and entries begin wherever a save did. So a signpost
stands at both ends of every uploaded run of blocks, and at every anchor: one key in 64, chosen by
its value, which writer and reader therefore agree on. Each lists the entries from the anchor
before it to the anchor after it.
"""

import bisect
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from kvkeep.arrays import Keys, Mask, stretches
from kvkeep.tiers.entry import Entry, Hit, Slot

_SPACING = 64
_RECORD = struct.Struct("<QH")  # the entry's id, and the length of its label
_COMPRESSED = 1 << 15  # added to that length if the bytes saved come before the label
_SAVED = struct.Struct("<Q")
_CHECKSUM_BYTES = 8


def anchors(keys: Keys) -> Mask:
    chosen: Mask = keys[:, 1] % _SPACING == 0
    return chosen


def of(keys: Keys, hits: Sequence[Hit], uploaded: Mask) -> Iterator[tuple[int, bytes]]:
    """The blocks that get a signpost after an upload, each with its signpost."""
    posted = anchors(keys) & uploaded
    for run in stretches(uploaded):
        posted[[run[0], run[-1]]] = True
    edges = np.concatenate(([-1], np.flatnonzero(anchors(keys)), [len(keys)]))
    hits = sorted(hits, key=lambda hit: hit.at)  # no two overlap, so their ends are in order too
    for block in np.flatnonzero(posted).tolist():
        before = edges[np.searchsorted(edges, block) - 1]
        after = edges[np.searchsorted(edges, block, side="right")]
        first = bisect.bisect_right(hits, before, key=lambda hit: hit.at + hit.length)
        near = hits[first : bisect.bisect_left(hits, after, key=lambda hit: hit.at)]
        yield block, _encode({hit.slot.id: hit.slot for hit in near}.values())


def _encode(slots: Iterable[Slot]) -> bytes:
    body = b"".join(map(_record, slots))
    return xxhash.xxh3_64_digest(body) + body


def _record(slot: Slot) -> bytes:
    label = slot.entry.label()
    if not slot.saved:
        return _RECORD.pack(slot.id, len(label)) + label
    return _RECORD.pack(slot.id, _COMPRESSED + len(label)) + _SAVED.pack(slot.saved) + label


def decode(note: bytes, known: set[int]) -> list[Slot]:
    """The entries whose ids are not yet `known`. A damaged signpost lists none."""
    body, start, slots = note[_CHECKSUM_BYTES:], 0, []
    if xxhash.xxh3_64_digest(body) != note[:_CHECKSUM_BYTES]:
        return []
    try:
        while start < len(body):
            id_, length = _RECORD.unpack_from(body, start)
            start, saved = start + _RECORD.size, 0
            if length >= _COMPRESSED:
                [saved] = _SAVED.unpack_from(body, start)
                start, length = start + _SAVED.size, length - _COMPRESSED
            start += length
            if id_ not in known:
                entry = Entry.from_label(body[start - length : start])
                slots.append(Slot(id_, 0, entry).resized(entry.size - saved))
    except (struct.error, ValueError):
        return []
    return slots
