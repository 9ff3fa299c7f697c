"""A folder on NFS or Lustre. It needs no lock and no database: only that a rename be atomic."""

import errno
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
        with _unless_gone(), (self._root / name).open("rb", buffering=0) as file:
            return move_all(os.preadv, file.fileno(), data, trailer)
        return False

    def write(self, name: str, data: Bytes, trailer: Bytes) -> None:
        self._create(name, data.data, trailer.data)

    def keep(self, items: Sequence[Listed]) -> list[bool]:
        return list(map(self._touch, items))

    def scan(self, folder: str) -> Iterator[list[Listed]]:
        for parent, _, names in os.walk(self._root / folder, onerror=_raise_unless_gone):
            page = []
            for path in (Path(parent, name) for name in names):
                with _unless_gone():
                    status = path.stat()
                    name = str(path.relative_to(self._root))
                    page.append(Listed(name, status.st_size, status.st_mtime))
            yield page

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with _unless_gone():
                (self._root / name).unlink()
        # Or each tenant would leave its folders behind for ever.
        for folder in sorted({f for name in names for f in Path(name).parents[:-2]}, reverse=True):
            with suppress(OSError):
                (self._root / folder).rmdir()

    def _note(self, name: str) -> bytes | None:
        with _unless_gone(), (self._root / name).open("rb") as file:
            return file.read(_LARGEST_NOTE)
        return None

    def _touch(self, item: Listed) -> bool:
        with _unless_gone():
            with suppress(PermissionError):  # another user's
                os.utime(self._root / item.name)
            return (self._root / item.name).stat().st_size > item.size
        return False

    def _create(self, name: str, *contents: bytes | memoryview) -> None:
        path = self._root / name
        draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            with self._open_new(draft) as file:
                file.writelines(contents)
            draft.rename(path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            if error.errno in _FINAL:
                raise RefusedError(error.strerror) from None
            raise

    def _open_new(self, path: Path) -> BinaryIO:
        def attempt() -> BinaryIO:
            if not path.parent.is_dir():
                for folder in reversed(path.relative_to(self._root).parents[:-1]):
                    (self._root / folder).mkdir(self._mode, exist_ok=True)
            return open(path, "xb", opener=partial(os.open, mode=self._mode & 0o666))

        with _unless_gone():  # a sweep may remove a folder before the file is in it
            return attempt()
        return attempt()


def _raise_unless_gone(error: OSError) -> None:
    if error.errno not in _GONE:
        raise error


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _raise_unless_gone(error)
