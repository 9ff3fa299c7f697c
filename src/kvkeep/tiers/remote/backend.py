"""What a kind of storage must offer: small notes, and entries that never change."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from typing import NamedTuple

from kvkeep.arrays import Bytes
from kvkeep.extras import needing
from kvkeep.tiers.remote.address import Address


class RefusedError(OSError):
    """The remote is there, and says no: waiting will not help."""


class Listed(NamedTuple):
    name: str
    size: int = 0
    used: float = 0.0


class Backend(ABC):
    """Names look like relative paths. Calls block, come from many threads, and raise OSError.

    No error's text holds a secret.
    """

    batch = 1
    """How many names one call of `get`, `put` or `keep` serves in one round trip."""
    streams = 32
    """How many entries to read at once."""
    lifetime = math.inf
    """The seconds after which the server drops what was not renewed."""
    budget: int | None = None
    """The bytes that clients must trim it to, if it frees no space by itself."""

    @abstractmethod
    def __init__(self, address: Address, timeout: float) -> None:
        """Does no I/O. Raises ValueError for an address that cannot be right."""

    @abstractmethod
    def connect(self) -> None:
        """Returns once the remote has answered. It is called again after any fault."""

    @abstractmethod
    def get(self, names: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def put(self, notes: Sequence[tuple[str, bytes]]) -> list[None]: ...

    @abstractmethod
    def read(self, name: str, data: Bytes, trailer: Bytes) -> bool:
        """Fills both buffers. False if the entry, or any part of it, is missing."""

    @abstractmethod
    def write(self, name: str, data: Bytes, trailer: Bytes) -> None: ...

    @abstractmethod
    def keep(self, items: Sequence[Listed]) -> list[bool]:
        """Marks notes (of size 0) and entries' data as used, and says which entries still exist."""

    @abstractmethod
    def scan(self, folder: str) -> Iterator[list[Listed]]:
        """Everything under `folder`, a page at a time."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None:
        """Takes names from `scan`."""

    def close(self) -> None:  # noqa: B027 - most hold nothing
        pass


def backend_for(address: Address, timeout: float) -> Backend:
    """Any installed package may offer one, under the name of its scheme."""
    offered = entry_points(group="kvkeep.remotes")
    if address.scheme not in offered.names:
        schemes = ", ".join(sorted(offered.names))
        raise ValueError(
            f"the URL must begin with one of {schemes}, and then ://; "
            "for another scheme, install the package that adds it"
        )
    point, *others = offered.select(name=address.scheme)
    package = point.dist and point.dist.name
    if rivals := [other.dist.name for other in others if other.dist]:
        raise ValueError(f"{package} and {rivals[0]} both add {point.name}://: uninstall one")
    extras = f"[{','.join(point.extras)}]" if point.extras else ""
    with needing(f"{package}{extras}"):
        backend: Backend = point.load()(address, timeout)
    return backend
