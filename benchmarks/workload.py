"""Paged KV in a model's shape, and the timed round trips that every contender makes."""

import os
import random
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import crew
from benchmarks.cases import HEADLINE, LLAMA, Case, Shape
from benchmarks.profiles import Figure, profiled, seconds
from benchmarks.report import number

BLOCK_TOKENS = HEADLINE.block_tokens
_MOST_SOURCES = 8192  # tokens; a longer prompt repeats its blocks, which nearly halves its memory


class Request(NamedTuple):
    tokens: list[int]
    source: list[int]
    target: list[int]


class Workload:
    """Prompts that are saved from some shuffled blocks, and loaded into others."""

    def __init__(
        self,
        tokens: int = HEADLINE.tokens,
        device: str = "cpu",
        shape: Shape = LLAMA,
        block_tokens: int = BLOCK_TOKENS,
        requests: int = 1,
    ) -> None:
        self.shape, self.block_tokens, self._requests = shape, block_tokens, requests
        self.length, self.bytes = tokens, tokens * shape.token_bytes
        self.tier_bytes = self.bytes * 3 // 2
        """A memory tier for it, which is full from the second prompt on."""
        self.servers: list[int] = []
        """The processes whose CPU time belongs in its profiles."""
        self.windowed = range(0, shape.layers if shape.window else 0, 2)
        self._blocks = tokens // block_tokens
        self._window = min(shape.window // block_tokens, self._blocks)

        pool = self._blocks + min(tokens, _MOST_SOURCES) // block_tokens
        size = (shape.layers, pool, block_tokens, shape.heads, shape.width)
        self._kv = torch.empty(size, dtype=getattr(torch, shape.dtype), device=device)
        self.layers = list(self._kv)
        self.words = self._kv.view(shape.layers, pool, -1).view(torch.int64)
        self.words[0].random_()
        for layer in range(1, shape.layers):
            # Quicker than drawing more, and no compressor finds one layer in another.
            torch.mul(self.words[0], random.getrandbits(62) | 1, out=self.words[layer])
        self._compared = self.words.new_empty((2, self._blocks, self.words.shape[2]))
        self.renew()

    @classmethod
    def of(cls, case: Case, device: str = "cpu") -> "Workload":
        return cls(case.tokens, device, case.shape, case.block_tokens, case.requests)

    @property
    def loaded_bytes(self) -> int:
        """A hit needs only the last window of a sliding layer."""
        skipped = len(self.windowed) * (self._blocks - self._window)
        return self.bytes - skipped * self.words[0, 0].nbytes

    def renew(self) -> None:
        """New tokens, blocks and bytes, so that nothing stored earlier can pass for them."""
        self.tokens = new_tokens(self.length)
        order = random.sample(range(self.words.shape[1]), self.words.shape[1])
        self.target, others = order[: self._blocks], order[self._blocks :]
        self.source = others + random.choices(others, k=self._blocks - len(others))
        self.words.add_(random.getrandbits(62))
        shares = (np.split(np.array(whole), self._requests) for whole in self._whole())
        self.requests = [Request(*(a.tolist() for a in own)) for own in zip(*shares, strict=True)]

    def timed_save(self, save: Callable[[], object]) -> Figure:
        """GB/s, which counts only if `timed_load` then passes."""
        self.renew()
        return self.rate(save)

    def timed_load(self, load: Callable[[], object]) -> Figure:
        self._erase()
        rate = self.rate(load, self.loaded_bytes)
        self.verify()
        return rate

    def slowest_loads(
        self, begin_save: Callable[[Request], object], load: Callable[[list[Request]], object]
    ) -> Figure:
        """The 99th percentile in ms of loading each request, just after a save has begun."""
        self._erase()
        others = [own._replace(tokens=new_tokens(len(own.tokens))) for own in self.requests]
        times = []

        def each() -> None:
            for request, other in zip(self.requests, others, strict=True):
                begin_save(other)
                times.append(seconds(lambda request=request: load([request])) * 1e3)

        profile = profiled(each)
        self.verify()
        middle, slow = np.percentile(times, [50, 99]).tolist()
        return Figure(slow, f"Median {number(middle)} ms. All loads and saves: {profile}")

    def verify(self) -> None:
        tables = self.words.new_tensor([self.source, self.target])
        for index, layer in enumerate(self.words):
            for table, rows in zip(tables, self._compared, strict=True):
                torch.index_select(layer, 0, table, out=rows)
            saved, loaded = self._compared[:, -self._window if index in self.windowed else 0 :]
            if saved.sub_(loaded).count_nonzero():
                raise AssertionError("the loaded bytes are not the saved ones")

    def rate(self, move: Callable[[], object], size: int | None = None) -> Figure:
        if self.words.is_cuda:
            torch.cuda.synchronize()
        return crew.rate(size or self.bytes, move, self.servers)

    def _whole(self) -> Request:
        return Request(self.tokens, self.source, self.target)

    def _erase(self) -> None:
        self.words.index_fill_(1, self.words.new_tensor(self.target), 0)


def new_tokens(length: int) -> list[int]:
    return random.choices(range(128_000), k=length)


def drop_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(FileNotFoundError), path.open("rb") as file:  # it may be being evicted
            os.fsync(file.fileno())  # dirty pages cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
