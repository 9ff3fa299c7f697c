"""The digest of tensors that may change at any time, as those of a model that is being trained."""

import functools
import hashlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from kvkeep.identity.digest import digest

_THREADS_FROM_BYTES = 32 << 20
_MOST_THREADS = 8  # more gain nothing on a memory bus
_ROW_WORDS = 1 << 16
_PIECE_WORDS = 1 << 23  # bounds the 64-bit products that a device holds at a time


class LiveWeights:
    """Hashes each tensor once, and again when torch has recorded a change to it."""

    def __init__(self) -> None:
        self._hashes: dict[object, bytes] = {}
        self._marks: dict[str, object] = {}
        self._digest = _combined({})

    def digest(self, tensors: Mapping[str, torch.Tensor], *, thorough: bool = False) -> str:
        """`thorough` hashes all: writes through `.data` or to inference tensors are silent."""
        marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        if thorough or marks != self._marks:
            known = {} if thorough else self._hashes
            changed = {mark: tensors[name] for name, mark in marks.items() if mark not in known}
            known = known | dict(zip(changed, _hash_all(changed.values()), strict=True))
            self._hashes = {mark: known[mark] for mark in marks.values()}
            self._digest = _combined({name: known[mark] for name, mark in marks.items()})
            self._marks = marks
        return self._digest


def tensors_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """The same for equal names, shapes, dtypes and values on one kind of device.

    It reads every byte, as one step of decoding does.
    """
    return _combined(dict(zip(tensors, _hash_all(tensors.values()), strict=True)))


def _combined(hashes: Mapping[str, bytes]) -> str:
    return digest("weights", hashes).hex()


def _mark(tensor: torch.Tensor) -> object:
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.dtype, tensor.shape, tensor.stride()


def _hash_all(tensors: Collection[torch.Tensor]) -> list[bytes]:
    # A device's tensors stay in the caller's thread, whose stream has their latest writes.
    small = sum(tensor.nbytes for tensor in tensors) < _THREADS_FROM_BYTES
    if small or not all(tensor.is_cpu for tensor in tensors):
        return list(map(_hash, tensors))
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        return list(pool.map(_hash, tensors))


def _hash(tensor: torch.Tensor) -> bytes:
    data = _bytes(tensor.detach().reshape(-1))
    running = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    running.update((data if data.is_cpu else _condensed(data).cpu()).numpy().data)
    return running.digest()


def _condensed(data: torch.Tensor) -> torch.Tensor:
    """A sum for each row of 32-bit words, so that a device sends the host next to nothing.

    Each word is first multiplied by a random odd 64-bit factor. So a change to one word always
    shows, and any other change to a row hides with a chance of 2**-32 at most.
    """
    factors, sums = _factors(data.device), [data.new_zeros(0, dtype=torch.int64)]
    for piece in torch.split(data, 4 * _PIECE_WORDS) if len(data) else ():
        padding = -len(piece) % (4 * _ROW_WORDS)
        fits = not padding and piece.storage_offset() % 4 == 0
        words = (piece if fits else torch.cat([piece, piece.new_zeros(padding)])).view(torch.int32)
        sums.append((words.view(-1, _ROW_WORDS) * factors).sum(dim=1))
    return torch.cat(sums)


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    noise = bytearray(hashlib.shake_128(b"kvkeep").digest(8 * _ROW_WORDS))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device)


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
