"""What vouches for an entry's bytes outside memory: a checksum for each block, or encryption."""

from collections.abc import Callable

import numpy as np

from kvkeep.arrays import Bytes, Mask
from kvkeep.extras import needing
from kvkeep.tiers.entry import PAGE, Entry
from kvkeep.tiers.format import codec, files

Sealed = tuple[Bytes, bytes]
"""The data to store, and the trailer."""
Shrink = Callable[[Bytes, int], Bytes]
"""See `Compression.shrink`."""


def unshrunk(data: Bytes, grain: int) -> Bytes:
    return data


class Seal:
    flags = 0
    identity = b""
    """Part of every namespace, so that stores with different keys never meet each other's KV."""

    def prepare(self, entry: Entry, data: Bytes, shrink: Shrink = unshrunk) -> Callable[[], Sealed]:
        """Does what can be done ahead. The thread that writes calls the result."""
        proof = b"".join(map(files.checksum, entry.rows(data)))
        return lambda: self._sealed(entry, shrink(data, PAGE), proof)

    def open(self, entry: Entry, data: Bytes, proof: bytes, size: int | None = None) -> Mask:
        """Turns the `size` bytes that begin `data` into KV, and says which blocks are sound."""
        if not self._expand(data[:size], data):
            return np.zeros(entry.blocks, bool)
        actual = np.frombuffer(b"".join(map(files.checksum, entry.rows(data))), "<u8")
        sound: Mask = actual == np.frombuffer(proof, "<u8", entry.blocks)
        return sound

    def proof(self, entry: Entry, trailer: bytes) -> bytes:
        """What `open` needs of the entry's trailer. Raises ValueError for any other trailer."""
        stored, flags, proof = files.decode_trailer(trailer)
        if stored != entry:
            raise ValueError("the file holds another entry")
        if flags & ~files.COMPRESSED != self.flags or not proof.startswith(self.identity):
            raise files.ForeignFileError("it was stored under another key")
        return proof

    def _sealed(self, entry: Entry, stored: Bytes, proof: bytes) -> Sealed:
        flags = self.flags | (files.COMPRESSED if len(stored) < entry.size else 0)
        return stored, files.encode_trailer(entry, flags, proof)

    def _expand(self, stored: Bytes, data: Bytes) -> bool:
        # The length decides, not the flag: an encrypted entry's tag vouches only for the former.
        return len(stored) == len(data) or codec.decompress(stored, data)


def seal_for(key: str | None) -> Seal:
    if key is None:
        return Seal()
    with needing("kvkeep[encryption]"):
        from kvkeep.tiers.format.encryption import Encryption  # noqa: PLC0415 - optional
    return Encryption(key)
