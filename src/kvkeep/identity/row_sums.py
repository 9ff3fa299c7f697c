"""Condenses tensors on their device, so that it sends the host next to nothing.

Each row of 32-bit words becomes one sum, in which every word has a random odd 64-bit factor. So a
change to one word always shows, and any other to a row hides with a chance of 2**-32 at most.
"""

import functools
import hashlib
import logging
from collections.abc import Callable, Iterable

import torch

log = logging.getLogger("kvkeep")

ROW_WORDS = 1 << 13
_PIECE_WORDS = 1 << 23  # bounds the 64-bit products that torch holds at a time

_Sums = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def row_sums(tensors: Iterable[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """For each tensor of bytes, its sums on the host. The caller waits for the device only once."""
    factors, summed = _factors().to(device), _quickest(device)
    sums = [summed(_words(data), factors) for data in tensors]
    return list(torch.split(torch.cat(sums).cpu(), list(map(len, sums))))


def _words(data: torch.Tensor) -> torch.Tensor:
    padding = -len(data) % 4
    if padding or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(padding)])
    return data.view(torch.int32)


def _by_torch(words: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    sums = []
    for piece in torch.split(words, _PIECE_WORDS):
        padding = -len(piece) % ROW_WORDS
        rows = torch.cat([piece, piece.new_zeros(padding)]) if padding else piece
        sums.append((rows.view(-1, ROW_WORDS) * factors).sum(dim=1))
    return torch.cat(sums)


@functools.cache
def _quickest(device: torch.device) -> _Sums:
    if device.type != "cuda":
        return _by_torch
    factors = _factors().to(device)
    sample = factors.view(torch.int32)[:-1]
    try:
        from kvkeep.identity.row_sums_kernel import by_triton  # noqa: PLC0415 - imports Triton

        if by_triton(sample, factors).equal(_by_torch(sample, factors)):
            return by_triton
    except Exception as error:  # noqa: BLE001 - a missing or broken compiler may raise anything
        log.warning("kvkeep: weights are read more slowly, as the kernel failed: %r", error)
    return _by_torch


@functools.cache
def _factors() -> torch.Tensor:
    """Kept on the host, since an engine that sleeps may discard what lies on its device."""
    noise = bytearray(hashlib.shake_128(b"kvkeep").digest(8 * ROW_WORDS))
    return torch.frombuffer(noise, dtype=torch.int64) | 1
