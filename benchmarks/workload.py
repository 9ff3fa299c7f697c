"""Paged KV in the shape of Llama-3-8B's, and the timed round trips that every contender makes."""

import os
import random
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.profiles import Figure, profiled
from kvkeep import machine

LAYERS, HEADS, HEAD_SIZE, BLOCK_TOKENS = 32, 8, 128, 16
TOKEN_BYTES = LAYERS * HEADS * 2 * HEAD_SIZE * 2
TOKENS = 4096
THREADS = min(machine.cores(), 8)
"""As many as kvkeep copies with. Peers and limits get the same."""


class Workload:
    """A prompt that is saved from some shuffled blocks, and loaded into others."""

    def __init__(self, tokens: int = TOKENS, device: str = "cpu") -> None:
        self.length, self.bytes = tokens, tokens * TOKEN_BYTES
        self.tier_bytes = self.bytes * 3 // 2
        """A memory tier for it, which is full from the second prompt on."""
        self._blocks = tokens // BLOCK_TOKENS
        # A very long prompt repeats its source blocks, which nearly halves the memory it needs.
        pool = self._blocks + min(tokens, 2 * TOKENS) // BLOCK_TOKENS
        shape = (LAYERS, pool, BLOCK_TOKENS, HEADS, 2 * HEAD_SIZE)
        self._kv = torch.zeros(shape, dtype=torch.bfloat16, device=device)
        self.layers = list(self._kv)
        self.words = self._kv.view(LAYERS, pool, -1).view(torch.int64)
        self.words[0].random_()
        for layer in range(1, LAYERS):
            torch.add(self.words[0], layer, out=self.words[layer])
        self.renew()

    def renew(self) -> None:
        """New tokens, blocks and bytes, so that nothing stored earlier can pass for them."""
        self.tokens = random.choices(range(128_000), k=self.length)
        order = random.sample(range(self.words.shape[1]), self.words.shape[1])
        self.target, others = order[: self._blocks], order[self._blocks :]
        self.source = others + random.choices(others, k=self._blocks - len(others))
        self.words.add_(random.getrandbits(62))

    def timed_save(self, save: Callable[[], object]) -> float:
        """GB/s, which counts only if `timed_load` then passes."""
        self.renew()
        return self.rate(save)

    def timed_load(self, load: Callable[[], object]) -> float:
        self.words.index_fill_(1, torch.tensor(self.target, device=self.words.device), 0)
        rate = self.rate(load)
        self.verify()
        return rate

    def verify(self) -> None:
        for layer in self.words:
            if not torch.equal(layer[self.source], layer[self.target]):
                raise AssertionError("the loaded bytes are not the saved ones")

    def rate(self, move: Callable[[], object]) -> float:
        if self.words.is_cuda:
            torch.cuda.synchronize()
        profile = profiled(move)
        return Figure(self.bytes / 1e9 / profile.wall, profile)


def drop_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
