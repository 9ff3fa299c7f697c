"""Entries: consecutive blocks of one layer group, kept together and findable one by one."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvkeep.arrays import KEY_BYTES, Bytes

PAGE = 4096
"""Direct I/O wants addresses, offsets and sizes in multiples of this."""
ENTRY_BYTES = 8 << 20
"""What blocks are packed to, which spreads the cost of a file and an index row."""
MAX_BLOCKS = 128
"""So that an entry's keys and checksums fit in a trailer of one page."""

_FIELDS = struct.Struct("<16s16s16sQQ")
_IMPLAUSIBLE = 1 << 40


@dataclass(frozen=True, slots=True)
class Entry:
    namespace: bytes
    tenant: bytes
    parent: bytes
    """The key of the block before the first; zeros at the head of a chain."""
    depth: int
    """How many tokens precede the first block."""
    block_bytes: int
    keys: bytes
    size: int = field(init=False, compare=False)
    """The bytes that it occupies: its blocks, then zeros up to a whole page."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", whole_pages(self.blocks * self.block_bytes))

    @property
    def blocks(self) -> int:
        return len(self.keys) // KEY_BYTES

    def key(self, row: int = 0) -> bytes:
        return self.keys[row * KEY_BYTES :][:KEY_BYTES]

    def rows(self, data: Bytes) -> Bytes:
        """The entry's bytes, one block a row."""
        return data[: self.blocks * self.block_bytes].reshape(self.blocks, self.block_bytes)

    def cut(self, start: int, stop: int, block_tokens: int) -> "Entry":
        """An entry of these blocks alone."""
        return replace(
            self,
            parent=self.key(start - 1) if start else self.parent,
            depth=self.depth + start * block_tokens,
            keys=self.keys[start * KEY_BYTES : stop * KEY_BYTES],
        )

    def label(self) -> bytes:
        """The entry as indexes and files record it."""
        fields = (self.namespace, self.tenant, self.parent, self.depth, self.block_bytes)
        return _FIELDS.pack(*fields) + self.keys

    @classmethod
    def from_label(cls, label: bytes) -> "Entry":
        blocks, extra = divmod(len(label) - _FIELDS.size, KEY_BYTES)
        if extra or not 1 <= blocks <= MAX_BLOCKS:
            raise ValueError(f"{len(label)} bytes are not an entry's label")
        namespace, tenant, parent, depth, block_bytes = _FIELDS.unpack_from(label)
        if not (0 < block_bytes < _IMPLAUSIBLE and depth < _IMPLAUSIBLE):
            raise ValueError(f"no entry has blocks of {block_bytes} bytes after {depth} tokens")
        return cls(namespace, tenant, parent, depth, block_bytes, label[_FIELDS.size :])


class Slot(NamedTuple):
    """An entry's place in a tier."""

    id: int
    """Never used twice, so it is also the generation of the place."""
    place: int
    entry: Entry
    saved: int = 0
    """The bytes that compression took off the entry. Never any in memory."""

    @property
    def size(self) -> int:
        """The bytes that it occupies, besides any trailer."""
        return self.entry.size - self.saved

    def resized(self, size: int) -> "Slot":
        if size % PAGE or not 0 < size <= self.entry.size:
            raise ValueError(f"an entry of {self.entry.size} bytes cannot be stored in {size}")
        return Slot(self.id, self.place, self.entry, self.entry.size - size)


class Hit(NamedTuple):
    """`length` consecutive blocks of a slot, from `row` on, match the keys asked from `at` on."""

    slot: Slot
    row: int
    at: int
    length: int


class Selection(NamedTuple):
    """The entries that meet every condition that is not None."""

    namespaces: Sequence[bytes] | None = None
    tenant: bytes | None = None
    used_before: int | None = None
    """Nanoseconds since the epoch."""


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE
