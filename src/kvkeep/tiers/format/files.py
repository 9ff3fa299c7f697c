"""The stored format of an entry, as docs/format.md describes it, and its I/O."""

import errno
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from kvkeep.arrays import Bytes
from kvkeep.tiers.entry import PAGE, Entry
from kvkeep.tiers.format.scratch import scratch

T = TypeVar("T")
AnyPath = str | Path

VERSION = 1
TRAILER_BYTES = PAGE
"""It follows the data, because a small first segment costs a direct write a third of its speed."""

ENCRYPTED, COMPRESSED = 1, 2
"""Flags."""

_MAGIC = b"kvkeep"
_START = struct.Struct("<6sHII")  # magic, version, flags, label length
_CHECKSUM = struct.Struct("<Q")
_DIRECT: int = getattr(os, "O_DIRECT", 0)


class ForeignFileError(ValueError):
    """A later release wrote it, or a store with another key: it is neither read nor removed."""


def encode_trailer(entry: Entry, flags: int, proof: bytes) -> bytes:
    """`proof` is what vouches for the data: see `Seal`."""
    label = entry.label()
    body = _START.pack(_MAGIC, VERSION, flags, len(label)) + label + proof
    body = body.ljust(TRAILER_BYTES - _CHECKSUM.size, b"\0")
    return body + checksum(body)


def decode_trailer(trailer: bytes) -> tuple[Entry, int, bytes]:
    """The entry, the flags and the proof. Raises ValueError for anything else."""
    body = trailer[: TRAILER_BYTES - _CHECKSUM.size]
    if not body.startswith(_MAGIC) or trailer[len(body) :] != checksum(body):
        raise ValueError("the trailer is damaged")
    _, version, flags, label_bytes = _START.unpack_from(body)
    if version != VERSION or flags & ~(ENCRYPTED | COMPRESSED):
        raise ForeignFileError(f"format {version} with flags {flags} needs a later kvkeep")
    entry = Entry.from_label(body[_START.size :][:label_bytes])
    return entry, flags, body[_START.size + label_bytes :]


def write_file(path: AnyPath, data: Bytes, encoded_trailer: bytes) -> None:
    """Overwrites the file, if there is one. `data` is a whole number of aligned pages."""
    trailer = scratch("trailer", TRAILER_BYTES)
    trailer[:] = np.frombuffer(encoded_trailer, np.uint8)

    def write(fd: int) -> None:
        if not move_all(os.pwritev, fd, data, trailer):
            raise OSError(errno.ENOSPC, "the write was cut short", str(path))
        if os.fstat(fd).st_size > (size := len(data) + TRAILER_BYTES):
            os.ftruncate(fd, size)

    _directly(write, path, os.O_WRONLY | os.O_CREAT)


def read_file(path: AnyPath, data: Bytes) -> bytes:
    """Fills `data` and returns the trailer. Raises ValueError if the file is too short."""
    trailer = scratch("trailer", TRAILER_BYTES)
    if not _directly(lambda fd: move_all(os.preadv, fd, data, trailer), path, os.O_RDONLY):
        raise ValueError("the file is cut short")
    return trailer.tobytes()


def read_entry(path: AnyPath) -> Entry:
    with open(path, "rb", buffering=0) as file:
        start = file.seek(max(os.fstat(file.fileno()).st_size - TRAILER_BYTES, 0))
        entry, flags, _ = decode_trailer(file.read(TRAILER_BYTES))
    if start not in (range(PAGE, entry.size, PAGE) if flags & COMPRESSED else [entry.size]):
        raise ValueError("the file is not as long as its trailer says")
    return entry


def is_later_format(path: AnyPath) -> bool | None:
    """None if there is no such file."""
    try:
        read_entry(path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        return isinstance(error, ForeignFileError)
    return False


def checksum(data: bytes | Bytes) -> bytes:
    return _CHECKSUM.pack(xxhash.xxh3_64_intdigest(memoryview(data)))  # type: ignore[arg-type]


def move_all(call: Callable[[int, list[memoryview], int], int], fd: int, *buffers: Bytes) -> bool:
    """Repeats `os.preadv` or `os.pwritev`, which may stop short. False if the file ends first."""
    rest, offset = [buffer.data for buffer in buffers], 0
    while rest and (moved := call(fd, rest, offset)):
        offset += moved
        while rest and moved >= len(rest[0]):
            moved -= len(rest.pop(0))
        rest[:1] = [first[moved:] for first in rest[:1]]
    return not rest


def _directly(use: Callable[[int], T], path: AnyPath, flags: int) -> T:
    """Or through the page cache, where direct I/O is missing or wants more than 4 KiB aligned."""
    try:
        return _with_file(use, path, flags | _DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return _with_file(use, path, flags)


def _with_file(use: Callable[[int], T], path: AnyPath, flags: int) -> T:
    fd = os.open(path, flags, 0o600)
    try:
        return use(fd)
    finally:
        os.close(fd)
