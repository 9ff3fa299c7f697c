"""What kvkeep is measured beside on a GPU. Under `--smoke`, a CPU may stand in for one."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from benchmarks.profiles import Figure, profiled
from benchmarks.report import sized
from benchmarks.workload import Workload
from kvkeep.layout.pages import Pages
from kvkeep.transfer.choice import mover_for
from kvkeep.transfer.mover import Piece
from kvkeep.workers import Workers

_MOST_COPIES = sized(8192, 64)  # of the loop, whose speed does not depend on their number
_WEIGHTS, _STEPS = sized((32, 4096, 8192), (2, 64, 128)), sized(500, 5)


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


def copies_alone(work: Workload, host: torch.Tensor, threads: Workers) -> dict[str, float]:
    """kvkeep's own copies of every block, without keys, an index or a policy around them."""
    mover = mover_for(Pages(work.layers))
    rows = host.numpy().reshape(len(work.source), -1)
    step = max(mover.batch_bytes[1] // mover.pages.block_bytes, 1)

    def each_batch(move: Callable[..., None], table: np.ndarray) -> None:
        spans, fence = (slice(at, at + step) for at in range(0, len(rows), step)), mover.fence()
        for copy in [threads.submit(move, [Piece(table[s], rows[s])], fence) for s in spans]:
            copy.result()

    work.renew()
    figures = {
        measure: work.rate(partial(each_batch, move, np.array(table)))
        for measure, move, table in (
            ("save", mover.gather, work.source),
            ("load", mover.scatter, work.target),
        )
    }
    work.verify()
    return figures


class DecodeLoop:
    """Bound by the device's memory, as decoding is."""

    def __init__(self) -> None:
        self._weights = torch.randn(_WEIGHTS, dtype=torch.bfloat16, device=device())
        self._hidden = self._weights.new_ones((8, _WEIGHTS[1]))
        self._step = self._compute
        self._compute()  # cuBLAS cannot start inside a capture
        if device() == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._compute()
            self._step = graph.replay

    def steps(self) -> dict[str, float]:
        def loop() -> None:
            for _ in range(_STEPS):
                self._step()
                self._hidden[0, 0].item()  # as an engine reads its token

        profile = profiled(loop)
        return {"ms": Figure(profile.wall * 1e3 / _STEPS, f"{_STEPS} steps: {profile}")}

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
