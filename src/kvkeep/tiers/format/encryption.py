"""Entries that leave memory encrypted and authenticated, with AES-256-GCM."""

import hmac
import secrets
from collections.abc import Callable

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from kvkeep.arrays import Bytes, Mask
from kvkeep.forks import no_fork
from kvkeep.tiers.entry import Entry, whole_pages
from kvkeep.tiers.format import files
from kvkeep.tiers.format.scratch import scratch
from kvkeep.tiers.format.seal import Seal, Sealed, Shrink, unshrunk

_IDENTITY_BYTES, _SALT_BYTES, _TAG_BYTES = 16, 32, 16  # the proof, in this order
_PIECE_BYTES = 512 << 10  # stays in the processor's cache
_SIZES = (
    32  # that a compressed entry can have, so that its size tells next to nothing of its prompt
)
_NONCE = bytes(12)  # each entry has a key of its own: random nonces would limit a fleet to 2**32


class Encryption(Seal):
    """One tag covers an entry's data and its label, so damage costs the whole entry."""

    flags = files.ENCRYPTED

    @no_fork()  # here and below: a child would wait for ever for a lock inside OpenSSL
    def __init__(self, key: str) -> None:
        self._key = hmac.digest(b"kvkeep", key.encode(errors="surrogateescape"), "sha256")
        self.identity = hmac.digest(self._key, b"identity", "sha256")[:_IDENTITY_BYTES]

    def prepare(self, entry: Entry, data: Bytes, shrink: Shrink = unshrunk) -> Callable[[], Sealed]:
        grain = whole_pages(entry.size // _SIZES)
        return lambda: self._encrypt(entry, shrink(data, grain))  # into that thread's own buffers

    @no_fork()
    def open(self, entry: Entry, data: Bytes, proof: bytes, size: int | None = None) -> Mask:
        proof, stored = proof.removeprefix(self.identity), data[:size]
        decryptor = self._cipher(proof[:_SALT_BYTES]).decryptor()
        decryptor.authenticate_additional_data(entry.label())
        for start in range(0, len(stored), _PIECE_BYTES):  # the library does not decrypt in place
            piece = stored[start : start + _PIECE_BYTES]
            plain = scratch("plaintext", len(piece))
            decryptor.update_into(piece.data, plain.data)
            piece[:] = plain
        try:
            decryptor.finalize_with_tag(proof[_SALT_BYTES:][:_TAG_BYTES])
        except InvalidTag:
            return np.zeros(entry.blocks, bool)
        return np.full(entry.blocks, self._expand(stored, data))

    @no_fork()
    def _encrypt(self, entry: Entry, data: Bytes) -> Sealed:
        salt, hidden = secrets.token_bytes(_SALT_BYTES), scratch("ciphertext", len(data))
        encryptor = self._cipher(salt).encryptor()
        encryptor.authenticate_additional_data(entry.label())
        encryptor.update_into(data.data, hidden.data)
        encryptor.finalize()
        return self._sealed(entry, hidden, self.identity + salt + encryptor.tag)

    def _cipher(self, salt: bytes) -> Cipher[modes.GCM]:
        key = hmac.digest(self._key, b"entry" + salt, "sha256")
        return Cipher(algorithms.AES(key), modes.GCM(_NONCE))
