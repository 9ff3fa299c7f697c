"""The stored format of an entry, as docs/format.md describes it, and its I/O."""

import errno
import operator
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from kvkeep.arrays import Bytes, Mask
from kvkeep.tiers.entry import PAGE, Entry

VERSION = 1
TRAILER_BYTES = PAGE
"""It follows the data, because a small first segment costs a direct write a third of its speed."""

_MAGIC = b"kvkeep"
_START = struct.Struct("<6sHII")  # magic, version, flags, label length
_CHECKSUM = struct.Struct("<Q")
_DIRECT: int = getattr(os, "O_DIRECT", 0)


class NewerFormatError(ValueError):
    """A later release wrote this file, so it is neither read nor removed."""


def encode_trailer(entry: Entry, data: Bytes) -> bytes:
    label = entry.label()
    checksums = b"".join(map(_checksum, entry.rows(data)))
    body = _START.pack(_MAGIC, VERSION, 0, len(label)) + label + checksums
    body = body.ljust(TRAILER_BYTES - _CHECKSUM.size, b"\0")
    return body + _checksum(body)


def decode_trailer(trailer: bytes) -> tuple[Entry, list[bytes]]:
    """The entry and its blocks' checksums. Raises ValueError for anything else."""
    body = trailer[: TRAILER_BYTES - _CHECKSUM.size]
    if not body.startswith(_MAGIC) or trailer[len(body) :] != _checksum(body):
        raise ValueError("the trailer is damaged")
    _, version, flags, label_bytes = _START.unpack_from(body)
    if version != VERSION or flags:
        raise NewerFormatError(f"format {version} with flags {flags} needs a later kvkeep")
    entry = Entry.from_label(body[_START.size :][:label_bytes])
    checksums, step = body[_START.size + label_bytes :], _CHECKSUM.size
    return entry, [checksums[i * step : (i + 1) * step] for i in range(entry.blocks)]


def write_file(path: Path, data: Bytes, encoded_trailer: bytes) -> None:
    """Overwrites the file, if there is one. `data` is a whole number of aligned pages."""
    trailer = _aligned_page()
    trailer[:] = np.frombuffer(encoded_trailer, np.uint8)
    with _opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        if (size := os.pwritev(fd, [data.data, trailer.data], 0)) != len(data) + TRAILER_BYTES:
            raise OSError(errno.ENOSPC, "the write was cut short", str(path))
        if os.fstat(fd).st_size > size:
            os.ftruncate(fd, size)


def read_file(path: Path, entry: Entry, data: Bytes) -> list[bytes]:
    """Fills `data` and returns the checksums that it should have. Raises ValueError if damaged."""
    trailer = _aligned_page()
    with _opened(path, os.O_RDONLY) as fd:
        got = os.preadv(fd, [data.data, trailer.data], 0)
    if got != len(data) + TRAILER_BYTES:
        raise ValueError("the file is cut short")
    stored, checksums = decode_trailer(trailer.tobytes())
    if stored != entry:
        raise ValueError("the file holds another entry")
    return checksums


def sound_blocks(entry: Entry, data: Bytes, checksums: list[bytes]) -> Mask:
    return np.array(list(map(operator.eq, map(_checksum, entry.rows(data)), checksums)))


def read_entry(path: Path) -> Entry:
    with path.open("rb", buffering=0) as file:
        start = file.seek(max(path.stat().st_size - TRAILER_BYTES, 0))
        entry, _ = decode_trailer(file.read(TRAILER_BYTES))
    if entry.size != start:
        raise ValueError("the file is not as long as its trailer says")
    return entry


def _checksum(data: bytes | Bytes) -> bytes:
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(memoryview(data)))  # type: ignore[arg-type]


def _aligned_page() -> Bytes:
    spare = np.empty(2 * PAGE, np.uint8)
    return spare[-spare.ctypes.data % PAGE :][:PAGE]


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    try:
        fd = os.open(path, flags | _DIRECT, 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        fd = os.open(path, flags, 0o600)  # this file system has no direct I/O
    try:
        yield fd
    finally:
        os.close(fd)
