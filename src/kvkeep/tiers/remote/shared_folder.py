"""A folder on NFS or Lustre. It needs no lock and no database: only that a rename be atomic."""

import errno
import itertools
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from kvkeep.arrays import Bytes
from kvkeep.tiers.format.files import move_all
from kvkeep.tiers.remote.address import Address
from kvkeep.tiers.remote.backend import Backend, Listed, RefusedError

_LARGEST_NOTE = 1 << 20
_GONE = (errno.ENOENT, errno.ESTALE)  # NFS reports the latter for a file that another host removed
_FINAL = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class SharedFolder(Backend):
    """Names stay text, since before Python 3.12.7 pathlib never frees one."""

    def __init__(self, address: Address, timeout: float) -> None:
        if address.host or not address.path.strip("/"):
            raise ValueError("write it as file:///folder, with three slashes")
        self.budget = address.size("budget", "100GiB")
        address.refuse_other_options("timeout and budget")
        self._root = Path(address.path)
        self._mode = 0o700

    def connect(self) -> None:
        try:
            self._root.mkdir(mode=0o700, exist_ok=True)  # not its parents: a mount may be missing
        except (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
            raise RefusedError(f"cannot create the folder: {error.strerror}") from None
        self._mode = self._root.stat().st_mode & 0o777  # what is in it is shared as it is

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        return list(map(self._note, names))

    def put(self, notes: Sequence[tuple[str, bytes]]) -> list[None]:
        for name, note in notes:
            self._create(name, note)
        return [None] * len(notes)

    def read(self, name: str, data: Bytes, trailer: Bytes) -> bool:
        with _unless_gone(), open(self._path(name), "rb", buffering=0) as file:
            return move_all(os.preadv, file.fileno(), data, trailer)
        return False

    def write(self, name: str, data: Bytes, trailer: Bytes) -> None:
        self._create(name, data.data, trailer.data)

    def keep(self, items: Sequence[Listed]) -> list[bool]:
        return list(map(self._touch, items))

    def scan(self, folder: str) -> Iterator[list[Listed]]:
        for parent, _, names in os.walk(self._root / folder, onerror=_raise_unless_gone):
            page = []
            for path in (f"{parent}/{name}" for name in names):
                with _unless_gone():
                    status, name = os.stat(path), path.removeprefix(self._path(""))
                    page.append(Listed(name, status.st_size, status.st_mtime))
            yield page

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with _unless_gone():
                os.unlink(self._path(name))
        # Or each tenant would leave its folders behind for ever.
        for folder in sorted({f for name in names for f in _folders(name)[1:]}, reverse=True):
            with suppress(OSError):
                os.rmdir(self._path(folder))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _note(self, name: str) -> bytes | None:
        with _unless_gone(), open(self._path(name), "rb") as file:
            return file.read(_LARGEST_NOTE)
        return None

    def _touch(self, item: Listed) -> bool:
        with _unless_gone():
            with suppress(PermissionError):  # another user's
                os.utime(self._path(item.name))
            return os.path.getsize(self._path(item.name)) > item.size
        return False

    def _create(self, name: str, *contents: bytes | memoryview) -> None:
        draft = f"{os.path.splitext(name)[0]}.{secrets.token_hex(8)}.tmp"
        try:
            with self._open_new(draft) as file:
                file.writelines(contents)
            os.rename(self._path(draft), self._path(name))
        except OSError as error:
            with suppress(FileNotFoundError):
                os.unlink(self._path(draft))
            if error.errno in _FINAL:
                raise RefusedError(error.strerror) from None
            raise

    def _open_new(self, name: str) -> BinaryIO:
        def attempt() -> BinaryIO:
            if not os.path.isdir(os.path.dirname(path := self._path(name))):
                for folder in _folders(name):
                    with suppress(FileExistsError):
                        os.mkdir(self._path(folder), self._mode)
            return open(path, "xb", opener=partial(os.open, mode=self._mode & 0o666))

        with _unless_gone():  # a sweep may remove a folder before the file is in it
            return attempt()
        return attempt()


def _folders(name: str) -> list[str]:
    """Those that a name lies in, the outermost first."""
    return list(itertools.accumulate(name.split("/")[:-1], os.path.join))


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in _GONE:
        raise error


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _raise_unless_gone(error)
