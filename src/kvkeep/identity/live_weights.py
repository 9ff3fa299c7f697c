"""The digest of tensors that may change at any time, as those of a model that is being trained."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
import xxhash

from kvkeep.identity.digest import digest
from kvkeep.identity.row_sums import row_sums

K = TypeVar("K")

_THREADS_FROM_BYTES = 32 << 20
_MOST_THREADS = 8  # more gain nothing on a memory bus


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
            known = known | _hash_all(changed)
            self._hashes = {mark: known[mark] for mark in marks.values()}
            self._digest = _combined({name: known[mark] for name, mark in marks.items()})
            self._marks = marks
        return self._digest


def tensors_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """The same for equal names, shapes, dtypes and values on one kind of device.

    It reads every byte, as one step of decoding does.
    """
    return _combined(_hash_all(tensors))


def _combined(hashes: Mapping[str, bytes]) -> str:
    return digest("weights", hashes).hex()


def _mark(tensor: torch.Tensor) -> object:
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.dtype, tensor.shape, tensor.stride()


def _hash_all(tensors: Mapping[K, torch.Tensor]) -> dict[K, bytes]:
    by_device: dict[torch.device, dict[K, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        by_device.setdefault(tensor.device, {})[name] = tensor
    hashes: dict[K, bytes] = {}
    for device, own in by_device.items():
        hashes.update(zip(own, _hash_on(device, list(own.values())), strict=True))
    return {name: hashes[name] for name in tensors}


def _hash_on(device: torch.device, tensors: list[torch.Tensor]) -> list[bytes]:
    if device.type != "cpu":  # in the caller's thread, whose stream has the latest writes
        return list(map(_hash, tensors, row_sums(map(_bytes, tensors), device)))
    if sum(tensor.nbytes for tensor in tensors) < _THREADS_FROM_BYTES:
        return list(map(_hash, tensors))
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        return list(pool.map(_hash, tensors))


def _hash(tensor: torch.Tensor, sums: torch.Tensor | None = None) -> bytes:
    running = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    running.update((_bytes(tensor) if sums is None else sums).numpy().data)
    return running.digest()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
