"""What kvkeep is measured beside on a GPU. Under `--smoke`, a CPU may stand in for one."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch

from benchmarks.contest import Round
from benchmarks.profiles import Figure, profiled
from benchmarks.report import sized
from benchmarks.workload import Workload
from kvkeep.layout.pages import Pages
from kvkeep.tiers.memory.region import Region
from kvkeep.transfer.choice import mover_for
from kvkeep.transfer.mover import Piece

_MOST_COPIES = sized(8192, 64)  # of the loop, whose speed does not depend on their number
_MATRIX = sized((4096, 8192), (64, 128))  # 64 MiB
_MATRICES_TIMED = sized(16_000, 10)


def device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if sized(True, False):
        raise SystemExit(f"this benchmark needs a GPU, and torch {torch.__version__} sees none")
    return "cpu"


def finish() -> None:
    torch.get_device_module(device()).synchronize()


class Link:
    """Plain copies between the device and pinned memory."""

    def __init__(self, work: Workload) -> None:
        self._work, pinned = work, device() == "cuda"
        self.host = torch.empty(work.bytes, dtype=torch.uint8, pin_memory=pinned)
        self._device = torch.empty_like(self.host, device=device())

    def round_trip(self) -> dict[str, float]:
        return {
            "save": self._work.rate(lambda: self.host.copy_(self._device)),
            "load": self._work.rate(lambda: self._device.copy_(self.host)),
        }

    def there_and_back(self) -> None:
        self.host.copy_(self._device)
        self._device.copy_(self.host)

    def both_ways(self) -> dict[str, float]:
        """Half of the bytes go each way, on two streams."""
        backend = torch.get_device_module(device())
        (down, up), (source, target) = self.host.chunk(2), self._device.chunk(2)
        copies = [(backend.Stream(), down, source), (backend.Stream(), target, up)]

        def both() -> None:
            for stream, to, origin in copies:
                with backend.stream(stream):
                    to.copy_(origin, non_blocking=True)
            finish()

        return {"each way": self._work.rate(both, down.nbytes)}


def block_loop(work: Workload, host: torch.Tensor) -> dict[str, float]:
    """One asynchronous copy for each block of each layer, with the views made beforehand."""
    blocks = [
        layer[n] for layer in work.words for n in work.target[: _MOST_COPIES // len(work.words)]
    ]
    rows = host[: len(blocks) * blocks[0].nbytes].view(torch.int64).view(len(blocks), -1).unbind()

    def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        finish()

    rate = partial(work.rate, size=len(blocks) * blocks[0].nbytes)
    return {"save": rate(partial(copy, rows, blocks)), "load": rate(partial(copy, blocks, rows))}


@contextmanager
def copies_alone(work: Workload) -> Iterator[Round]:
    """kvkeep's own copies of every block, without keys, an index or a policy around them."""
    mover, region = mover_for(Pages(work.layers)), Region(work.bytes)
    if mover.pin:
        region.pin_with(mover.pin)
    rows = region.view(0, work.bytes).reshape(len(work.source), -1)

    def rate(move: Callable[..., None], blocks: list[int]) -> float:
        pieces = [Piece(np.array(blocks), rows)]
        return work.rate(lambda: move(pieces, mover.fence()))

    def round_trip() -> dict[str, float]:
        work.renew()
        saved, loaded = rate(mover.gather, work.source), rate(mover.scatter, work.target)
        work.verify()
        return {"save": saved, "load": loaded}

    with closing(region):
        yield round_trip


class DecodeLoop:
    """Bound by the device's memory, as decoding is."""

    def __init__(self, gibibytes: int) -> None:
        shape = (sized(16 * gibibytes, 2), *_MATRIX)
        self._weights = torch.randn(shape, dtype=torch.bfloat16, device=device())
        self._hidden = self._weights.new_ones((8, _MATRIX[0]))
        self._step = self._compute
        self._compute()  # cuBLAS cannot start inside a capture
        if device() == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._compute()
            self._step = graph.replay

    def steps(self) -> dict[str, float]:
        steps = _MATRICES_TIMED // len(self._weights)

        def loop() -> None:
            for _ in range(steps):
                self._step()
                self._hidden[0, 0].item()  # as an engine reads its token

        profile = profiled(loop)
        return {"ms": Figure(profile.wall * 1e3 / steps, f"{steps} steps: {profile}")}

    def _compute(self) -> None:
        for weight in self._weights:
            self._hidden.copy_((self._hidden @ weight)[:, : len(weight)].tanh())


@contextmanager
def meanwhile(task: Callable[[], None]) -> Iterator[None]:
    """Repeats `task` on another thread and stream, from before the block begins until it ends."""
    backend, over = torch.get_device_module(device()), threading.Event()

    def repeat() -> None:
        with backend.stream(backend.Stream()):
            while not over.is_set():
                task()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(task).result()
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            over.set()
        repeating.result()


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Leaves in its list the most bytes that the block added on the GPU."""
    before, peak = torch.cuda.memory_allocated(), []
    if device() == "cuda":
        torch.cuda.reset_peak_memory_stats()
    yield peak
    peak.append(torch.cuda.max_memory_allocated() - before)
