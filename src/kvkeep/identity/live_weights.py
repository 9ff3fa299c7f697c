"""The digest of tensors that may change at any time, as those of a model that is being trained."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from kvkeep.identity.digest import digest

_PIECE_BYTES = 16 << 20  # bounds what a device's tensor takes on the host while it is hashed
_THREADS = 4
_QUICK_BYTES = 1 << 30  # hashed in about a tenth of a second
_CHECKING_SHARE = 0.02  # of the time, for more than that


class LiveWeights:
    """Hashes each tensor once, and again when its address, version or sample has changed.

    Writes through `.data` or to inference tensors change no version, so only the sample shows
    them. It has an element of every row and of every column.
    """

    def __init__(self) -> None:
        self._hashes: dict[object, bytes] = {}
        self._marks: dict[str, object] = {}
        self._digest = digest("weights", {}).hex()
        self._next_check = 0.0

    @torch.no_grad()
    def digest(self, tensors: Mapping[str, torch.Tensor], *, thorough: bool = False) -> str:
        """The same for equal names, shapes, dtypes and values, wherever they lie.

        `thorough` hashes all again, to find a write that the sample has missed. For large weights
        it does so only as often as takes a small share of the time.
        """
        started = time.monotonic()
        if thorough and (_are_quick(tensors.values()) or started >= self._next_check):
            self._hashes, self._marks = {}, {}
        marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        if marks != self._marks:
            changed = {m: tensors[name] for name, m in marks.items() if m not in self._hashes}
            known = self._hashes | dict(zip(changed, _hash_all(changed.values()), strict=True))
            if not self._hashes:
                self._next_check = started + (time.monotonic() - started) / _CHECKING_SHARE
            self._hashes = {mark: known[mark] for mark in marks.values()}
            self._digest = digest("weights", {name: known[m] for name, m in marks.items()}).hex()
            self._marks = marks
        return self._digest


def _are_quick(tensors: Collection[torch.Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors) <= _QUICK_BYTES


def _mark(tensor: torch.Tensor) -> object:
    version = None if tensor.is_inference() else tensor._version
    elements = tensor.reshape(-1)
    if tensor.ndim > 1:  # steps of one short of a row, then the whole last row
        width = tensor.shape[-1]
        elements = torch.cat([_bytes(elements[:: max(width - 1, 1)]), _bytes(elements[-width:])])
    sample = xxhash.xxh3_64_intdigest(_bytes(elements).cpu().numpy().data)
    return tensor.data_ptr(), version, tensor.dtype, tensor.shape, tensor.stride(), sample


def _hash_all(tensors: Collection[torch.Tensor]) -> list[bytes]:
    if _are_quick(tensors):
        return list(map(_hash, tensors))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(_hash, tensors))


def _hash(tensor: torch.Tensor) -> bytes:
    running = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for piece in torch.split(_bytes(tensor.detach().reshape(-1)), _PIECE_BYTES):
        running.update(piece.cpu().numpy().data)
    return running.digest()


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
