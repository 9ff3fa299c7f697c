"""A prompt as a chain of block hashes, each of which stands for everything up to its block."""

import array
import hashlib
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvkeep.arrays import KEY_BYTES, Keys, as_keys
from kvkeep.identity.digest import digest

MAX_TOKENS = 2**24
_TOKEN = np.dtype("<u4")
_NO_TENANT = bytes(KEY_BYTES)


class _Array(Protocol):
    def __array__(self) -> Any: ...


Tokens = Sequence[int] | _Array
Salt = str | bytes | None


@dataclass(frozen=True, eq=False)
class Chain:
    """Holds nothing of the model, so one chain serves every shard and layer group."""

    hashes: Keys
    block_tokens: int
    tenant: bytes = _NO_TENANT

    @classmethod
    def from_tokens(
        cls,
        tokens: Tokens,
        block_tokens: int,
        *,
        salt: Salt = None,
        context: object = None,
        marks: Iterable[tuple[int, object]] = (),
    ) -> "Chain":
        """Hashes the whole blocks of `tokens`.

        `context` is whatever else affects every token, such as an adapter's digest. Each mark is a
        token position and what takes effect there, such as an image's digest. Both are JSON values.
        """
        tenant = tenant_of(salt)
        data, step = token_ids(tokens).tobytes(), block_tokens * _TOKEN.itemsize
        blocks = len(data) // step
        marked: dict[int, list[object]] = {}
        for position, content in sorted(marks, key=lambda mark: mark[0]):
            marked.setdefault(min(position // block_tokens, blocks), []).append((position, content))

        seed = digest("chain", block_tokens, tenant, context)
        digests: list[bytes] = []
        starts = sorted({0, *marked})
        for start, stop in zip(starts, [*starts[1:], blocks], strict=True):
            running = hashlib.sha256(digest("marks", seed, marked.get(start)))
            update, current, append = running.update, running.digest, digests.append
            for offset in range(start * step, stop * step, step):
                update(data[offset : offset + step])
                append(current())
            seed = current()
        return cls(_truncate(digests), block_tokens, tenant)

    @classmethod
    def from_keys(cls, keys: Iterable[bytes], block_tokens: int) -> "Chain":
        """Adopts an engine's own block keys, each of which must cover all that precedes it."""
        digests = [hashlib.sha256(b"key" + key).digest() for key in keys]
        return cls(_truncate(digests), block_tokens)

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def tokens(self) -> int:
        return len(self) * self.block_tokens

    def head(self, tokens: int) -> "Chain":
        """The chain of the first `tokens` tokens."""
        return Chain(self.hashes[: tokens // self.block_tokens], self.block_tokens, self.tenant)

    def keys(self, namespace: bytes, block_tokens: int) -> Keys:
        """One key for each whole block of `block_tokens`, a multiple of the chain's own."""
        every = block_tokens // self.block_tokens
        # Both sides are independent SHA-256 outputs, so XOR binds them as well as a third hash.
        return self.hashes[every - 1 :: every] ^ as_keys(namespace)


def token_count(tokens: Any) -> int:
    return int(tokens.shape[-1]) if hasattr(tokens, "shape") else len(tokens)


def tenant_of(salt: Salt) -> bytes:
    if not isinstance(salt, Salt):
        raise TypeError(f"salt must be a string, bytes or None, not {type(salt).__name__}")
    return _NO_TENANT if salt is None else digest("tenant", salt)


def _truncate(digests: list[bytes]) -> Keys:
    return as_keys(b"".join(digests))[::2]


def token_ids(tokens: Any) -> NDArray[np.uint32]:
    """A checked copy."""
    problem = "tokens must be one sequence of integers from 0 to 2**32 - 1"
    if hasattr(tokens, "__array__"):
        ids = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f"{problem}, not {ids.dtype} of shape {ids.shape}")
        _check_length(len(ids))
        if ids.size and ids.dtype != _TOKEN and not 0 <= int(ids.min()) <= int(ids.max()) < 2**32:
            raise ValueError(f"{problem}, not from {ids.min()} to {ids.max()}")
    elif isinstance(tokens, str | bytes | bytearray) or not isinstance(tokens, Sequence):
        raise TypeError(f"{problem}, not {type(tokens).__name__}: tokenize the prompt first")
    else:
        _check_length(len(tokens))
        try:
            ids = np.asarray(array.array("I", tokens))  # four times as quick as NumPy on a list
        except (TypeError, OverflowError):
            at = next(at for at, token in enumerate(tokens) if not _is_token(token))
            raise ValueError(f"{problem}, but token {at} is {reprlib.repr(tokens[at])}") from None
    return ids.astype(_TOKEN)


def _is_token(value: object) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) < 2**32


def _check_length(count: int) -> None:
    if count > MAX_TOKENS:
        raise ValueError(f"a prompt of {count:,} tokens is past the limit of {MAX_TOKENS:,}")
