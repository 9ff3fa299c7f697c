"""Storage back ends as contenders, through SGLang's own host pool and cache controller.

Every round has fresh keys and bytes. Reads include their lookup, and writes a `flush()` where there
is one. It runs in `.envs/sglang`.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from envs.sglang_cpu.rig import LAYOUTS, Rig

# isort: split
import torch
from sglang.srt.mem_cache.utils import get_hash_str

from benchmarks import crew
from benchmarks.allocator import keep_freed_memory
from benchmarks.cases import Case
from benchmarks.contest import Round
from benchmarks.peers import KVKEEP, SGLANG
from benchmarks.profiles import Figure, profiled
from benchmarks.workload import drop_page_cache
from kvkeep.engines.sglang.launch import EXTRA_CONFIG

_BACKENDS = {KVKEEP: ("dynamic", EXTRA_CONFIG), SGLANG: ("file",)}


class Pool:
    def __init__(self, case: Case) -> None:
        shape = case.shape  # a back end sees only bytes, so every shape passes as K and V in bf16
        sizes = (shape.layers, shape.heads, shape.head_bytes // 4)
        self._rig = Rig(case.tokens, case.block_tokens, LAYOUTS[0], *sizes)
        self._starts = self._rig.slots[:: case.block_tokens].tolist()
        words = case.block_tokens * shape.token_bytes // 8
        self._pages = torch.arange(len(self._starts))[:, None] + torch.randint(2**62, (words,))

    def round_trip(self, backend: str, *, warm: bool) -> dict[str, float]:
        rig = self._rig
        self._pages.add_(1)  # so that stale or deduplicated data cannot pass
        keys = self._new_keys()
        with tempfile.TemporaryDirectory(prefix="hicache-") as folder:
            os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = folder
            self._attach(backend)
            figures = {"save": self._set(keys)}
            if warm:
                figures |= {"warm load": self._get(keys), "exists": self._exists(keys)}
            if backend == KVKEEP:  # its memory tier goes with it
                rig.detach()
                self._attach(backend)
            drop_page_cache(Path(folder))
            figures["load"] = self._get(keys)
            rig.detach()
        return figures

    def _new_keys(self) -> list[str]:
        rig = self._rig
        return get_hash_str(list(range(len(rig.slots))), os.urandom(32).hex(), rig.host.page_size)

    def _attach(self, backend: str) -> None:
        """With one page there and back, as a running server has its one-off costs behind it."""
        self._rig.attach(*_BACKENDS[backend])
        self._write(keys := self._new_keys()[:1])
        self._read(keys)

    def _write(self, keys: list[str]) -> None:
        rig = self._rig
        if not rig.set(keys) or (hasattr(rig.backend, "flush") and rig.backend.flush()):
            raise AssertionError("the back end dropped a write")

    def _read(self, keys: list[str]) -> None:
        if (counts := (self._rig.exists(keys), self._rig.get(keys))) != (len(keys), len(keys)):
            raise AssertionError(f"of {len(keys)} pages, {counts} were found and read")

    def _set(self, keys: list[str]) -> Figure:
        rig = self._rig
        for start, page in zip(self._starts, self._pages, strict=True):
            rig.host.set_from_flat_data_page(start, page.view(torch.bfloat16))
        return crew.rate(self._pages.nbytes, partial(self._write, keys))

    def _get(self, keys: list[str]) -> Figure:
        rig = self._rig
        rig.host.kv_buffer.zero_()
        rate = crew.rate(self._pages.nbytes, partial(self._read, keys))
        for start, page in zip(self._starts, self._pages, strict=True):
            if not torch.equal(rig.host.get_data_page(start).view(torch.int64), page):
                raise AssertionError(f"the page at slot {start} came back with other bytes")
        return rate

    def _exists(self, keys: list[str]) -> Figure:
        """Thousands of keys a second."""
        found = []

        def ask() -> None:
            until = time.monotonic() + 0.1
            while time.monotonic() < until:
                found.append(self._rig.exists(keys))

        profile = profiled(ask)
        return Figure(sum(found) / profile.wall / 1e3, profile)


@contextmanager
def _contender(case: Case, backends: list[str]) -> Iterator[dict[str, Round]]:
    torch.set_num_threads(1)  # as in the scheduler process of a GPU server
    keep_freed_memory()
    pool = Pool(case)
    yield {name: partial(pool.round_trip, name, warm=KVKEEP in backends) for name in backends}


if __name__ == "__main__":
    crew.serve(_contender)
