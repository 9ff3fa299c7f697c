"""The digest of tensors that may change at any time, as those of a model that is being trained."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from kvkeep.identity.digest import digest

_PIECE_BYTES = 16 << 20  # bounds what a device's tensor takes on the host while it is hashed
_THREADS = 4


class LiveWeights:
    """Hashes each tensor once, and again when its address, version or sample has changed.

    Writes through `.data` leave the version alone, so only the sample shows them. It has an
    element of every row.
    """

    def __init__(self) -> None:
        self._hashes: dict[object, bytes] = {}
        self._marks: dict[str, object] = {}
        self._digest = digest("weights", {}).hex()

    @torch.no_grad()
    def digest(self, tensors: Mapping[str, torch.Tensor]) -> str:
        """The same for equal names, shapes, dtypes and values, wherever they lie."""
        marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        if marks != self._marks:
            changed = {m: tensors[name] for name, m in marks.items() if m not in self._hashes}
            with ThreadPoolExecutor(_THREADS) as pool:
                known = self._hashes | dict(
                    zip(changed, pool.map(_hash, changed.values()), strict=True)
                )
            self._hashes = {mark: known[mark] for mark in marks.values()}
            self._digest = digest("weights", {name: known[m] for name, m in marks.items()}).hex()
            self._marks = marks
        return self._digest


def _mark(tensor: torch.Tensor) -> object:
    version = None if tensor.is_inference() else tensor._version
    # One short of a row, so that the sample also walks through the columns.
    step = max(tensor.shape[-1] - 1, 1) if tensor.ndim > 1 else 1
    sample = xxhash.xxh3_64_intdigest(_bytes(tensor.reshape(-1)[::step]).cpu().numpy().data)
    return tensor.data_ptr(), version, tensor.dtype, tensor.shape, tensor.stride(), sample


def _hash(tensor: torch.Tensor) -> bytes:
    running = xxhash.xxh3_128(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    for piece in torch.split(_bytes(tensor.detach().reshape(-1)), _PIECE_BYTES):
        running.update(piece.cpu().numpy().data)
    return running.digest()


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
