"""The stored format of an entry, as docs/format.md describes it, and its I/O."""

import errno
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
HEADER_BYTES = PAGE

_MAGIC = b"kvkeep"
_START = struct.Struct("<6sHII")  # magic, version, flags, label length
_CHECKSUM = struct.Struct("<Q")
_DIRECT: int = getattr(os, "O_DIRECT", 0)


class NewerFormatError(ValueError):
    """A later release wrote this file, so it is neither read nor removed."""


def encode_header(entry: Entry, data: Bytes) -> bytes:
    label = entry.label()
    checksums = b"".join(map(_checksum, entry.rows(data)))
    body = _START.pack(_MAGIC, VERSION, 0, len(label)) + label + checksums
    body = body.ljust(HEADER_BYTES - _CHECKSUM.size, b"\0")
    return body + _checksum(body)


def decode_header(header: bytes) -> tuple[Entry, list[bytes]]:
    """The entry and its blocks' checksums. Raises ValueError for anything else."""
    body = header[: HEADER_BYTES - _CHECKSUM.size]
    if not body.startswith(_MAGIC) or header[len(body) :] != _checksum(body):
        raise ValueError("the header is damaged")
    _, version, flags, label_bytes = _START.unpack_from(body)
    if version != VERSION or flags:
        raise NewerFormatError(f"format {version} with flags {flags} needs a later kvkeep")
    entry = Entry.from_label(body[_START.size :][:label_bytes])
    checksums, step = body[_START.size + label_bytes :], _CHECKSUM.size
    return entry, [checksums[i * step : (i + 1) * step] for i in range(entry.blocks)]


def write_file(path: Path, entry: Entry, data: Bytes) -> None:
    """`data` is page-aligned and `entry.size` long."""
    header = _aligned_page()
    header[:] = np.frombuffer(encode_header(entry, data), np.uint8)
    with _opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        if os.pwritev(fd, [header.data, data.data], 0) != HEADER_BYTES + len(data):
            raise OSError(errno.ENOSPC, "the write was cut short", str(path))


def read_file(path: Path, entry: Entry, data: Bytes) -> Mask:
    """Fills `data`, and says which blocks are sound. Raises ValueError if none can be."""
    header = _aligned_page()
    with _opened(path, os.O_RDONLY) as fd:
        got = os.preadv(fd, [header.data, data.data], 0)
    stored, checksums = decode_header(header[:got].tobytes())
    if stored != entry:
        raise ValueError("the file holds another entry")
    whole = (got - HEADER_BYTES) // entry.block_bytes
    rows = entry.rows(data)
    return np.array([i < whole and _checksum(rows[i]) == checksums[i] for i in range(len(rows))])


def read_entry(path: Path) -> Entry:
    with path.open("rb", buffering=0) as file:
        return decode_header(file.read(HEADER_BYTES))[0]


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
