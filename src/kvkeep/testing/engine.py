"""A stand-in for an engine: paged memory whose KV is a function of the prompt."""

from collections.abc import Mapping

import numpy as np
import torch

from kvkeep.identity.chain import Salt
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Kind
from kvkeep.store import Store

MODEL = Model("org/model", "weights")
BLOCK_TOKENS = 4
BLOCK_BYTES = 16384
UNTOUCHED = 0xAB


def prompt(seed: int, blocks: int) -> list[int]:
    return [seed * 100_000 + token for token in range(blocks * BLOCK_TOKENS)]


class Engine:
    """Two layers of 8 KiB a block."""

    def __init__(
        self,
        store: Store,
        blocks: int = 256,
        model: Model = MODEL,
        kinds: Mapping[int, Kind] | None = None,
    ) -> None:
        self.memory = torch.zeros(2, blocks, BLOCK_BYTES // 2, dtype=torch.uint8)
        self.cache = store.bind(list(self.memory), model, BLOCK_TOKENS, kinds=kinds)

    def lookup(self, tokens: list[int], salt: Salt = None) -> int:
        return self.cache.lookup(tokens, salt) // BLOCK_TOKENS

    def save(self, tokens: list[int], salt: Salt = None) -> int:
        """Returns the blocks kept."""
        kv = kv_of(tokens)
        self.memory[:, : kv.shape[1]] = kv
        return self.cache.save(tokens, range(kv.shape[1]), salt).result() // BLOCK_TOKENS

    def load(self, tokens: list[int], salt: Salt = None) -> int:
        """Returns the blocks restored, having checked every byte of the engine's memory."""
        kv = kv_of(tokens)
        table = list(reversed(range(self.memory.shape[1])))[: kv.shape[1]]
        self.memory.fill_(UNTOUCHED)
        hit = self.cache.load(tokens, table, salt).result() // BLOCK_TOKENS
        assert torch.equal(self.memory[:, table[:hit]], kv[:, :hit])
        past = self.memory[:, table[hit:]]
        assert ((past == 0).all(-1) | (past == UNTOUCHED).all(-1)).all()
        assert (self.memory[:, : -len(table)] == UNTOUCHED).all()
        return hit


def kv_of(tokens: list[int]) -> torch.Tensor:
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    seeds = (abs(hash(tuple(tokens[:end]))) for end in ends)
    raw = bytearray().join(np.random.default_rng(seed).bytes(BLOCK_BYTES) for seed in seeds)
    return torch.frombuffer(raw, dtype=torch.uint8).view(len(ends), 2, -1).transpose(0, 1)
