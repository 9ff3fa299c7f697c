"""A GPU.

`make gpu-check` measures this. The cases are those of the memory tier, with the KV on the GPU. The
limit is one plain copy to or from pinned memory, and the goal is 90% of it. With small blocks, the
goal is also twice the speed of a loop that makes one such copy for each block of each layer.
Saves and loads are whole calls, from the list of tokens on. "Copies alone" leaves out their keys,
the index and the policy. That work is serial Python and SQLite (the stages `caller`, `save` and
`load`), and takes about as long as the link needs for these prompts. The copies alone miss too,
except on the longest prompt: Python queues each 16 MiB (the stage `copy`) hardly sooner than the
link moves it, and starting and ending a call adds some ms.

From disk, the limit is the slower of the device and the link, which only a pipeline can come near.
The decode loop replays a CUDA graph of small matrix products over 2 GiB of weights, and reads a
result after each step, while saves and loads run without a pause.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import cases
from benchmarks.bound import KEEPS_THE_NEWEST, Bound
from benchmarks.cases import HEADLINE, Case
from benchmarks.contest import medians
from benchmarks.gpu_rivals import (
    DecodeLoop,
    Link,
    block_loop,
    copies_alone,
    device,
    meanwhile,
    peak_memory,
)
from benchmarks.limits import THREADS, Device
from benchmarks.report import Cell, progress
from benchmarks.workload import Workload, drop_page_cache, new_tokens
from kvkeep import Store
from kvkeep.workers import Workers

_ROUNDS, _SHARE = 7, 0.9
_CASES = (
    HEADLINE,
    *cases.SHAPES,
    cases.SHORTEST,
    cases.LONGEST,
    *cases.BLOCKS,
    cases.MANY_REQUESTS,
)
_SMALL_BLOCKS = (cases.SHAPES[1], cases.BLOCKS[0])
_OWN, _COPIES, _LINK, _LOOP = "kvkeep", "its copies", "pinned copy", "copy loop"
_STAGING_MIB = 80


def run() -> list[Cell]:
    staging = _staging()  # first, while the buffers do not yet exist
    grid = [cell for case in _CASES for cell in _one_way(case)]
    return [*grid, _both_ways(), _from_disk(), _beside_decoding(), staging]


@contextmanager
def _full_tier(case: Case, workloads: int = 1) -> Iterator[list[tuple[Workload, Bound]]]:
    works, size = [Workload.of(case, device()) for _ in range(workloads)], case.tier_bytes
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(folder, size * workloads, disk=0, policy=KEEPS_THE_NEWEST) as store,
    ):
        bound = [Bound(store, work) for work in works]
        bound[0].fill(size * workloads)
        yield list(zip(works, bound, strict=True))


def _one_way(case: Case) -> Iterator[Cell]:
    progress(f"GPU: {case.name}")
    with _full_tier(case) as [(work, bound)]:
        link, threads = Link(work), Workers("copy", THREADS)
        turns = {_OWN: bound.round_trip, _LINK: link.round_trip}
        turns[_COPIES] = partial(copies_alone, work, link.host, threads)
        if case in _SMALL_BLOCKS:
            turns[_LOOP] = partial(block_loop, work, link.host)
        results = medians(turns, _ROUNDS)
        threads.stop()
    for name, suffix in ((_OWN, ""), (_COPIES, ", copies alone")):
        for measure, figures in results.items():
            own, loop = figures[name], {_LOOP: figures[_LOOP]} if _LOOP in figures else {}
            met = own >= max(_SHARE * figures[_LINK], 2 * figures.get(_LOOP, 0))
            limit, column = {_LINK: figures[_LINK]}, measure.title() + suffix
            yield Cell(case.name, "GB/s", own, loop, limit, met=met, column=column)


def _both_ways() -> Cell:
    with _full_tier(HEADLINE, 2) as [(work, reader), (written, writer)]:

        def both() -> None:
            saving = writer.begin_save(written.requests[0])
            reader.load()
            saving.result()

        def own() -> dict[str, float]:
            work.timed_save(reader.save)
            written.renew()
            one_way = work.timed_load(both)
            written.timed_load(writer.load)
            return {"each way": one_way}

        figures = medians({_OWN: own, _LINK: Link(work).both_ways}, _ROUNDS)["each way"]
    return _near_limit("Both directions at once, each", figures.pop(_OWN), figures)


def _from_disk() -> Cell:
    work = Workload.of(HEADLINE, device())
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder, "store"), work.tier_bytes) as store,
        Store(Path(folder, "store"), work.tier_bytes, disk=0) as memory_alone,
    ):
        bound = Bound(store, work)

        def own() -> dict[str, float]:
            store.clear()
            work.timed_save(bound.save)
            memory_alone.clear()
            drop_page_cache(store.settings.dir)
            return {"load": work.timed_load(bound.load)}

        disk = Device(work.bytes, Path(folder, "device")).rounds(work.bytes)
        figures = medians({_OWN: own, _LINK: Link(work).round_trip} | disk, 3)["load"]
    limit = min(figures[_LINK], max(figures[name] for name in disk))
    return _near_limit("From disk to the GPU", figures[_OWN], {"device or link": limit})


def _beside_decoding() -> Cell:
    with _full_tier(HEADLINE) as [(work, bound)]:
        loop = DecodeLoop()

        def transfer() -> None:  # without `renew` and `verify`, whose kernels would count too
            request = work.requests[0]._replace(tokens=new_tokens(work.length))
            bound.begin_save(request).result()
            bound.load([request])

        def beside() -> dict[str, float]:
            with meanwhile(transfer):
                figures = loop.steps()
            work.verify()
            return figures

        ms = medians({_OWN: beside, "alone": loop.steps}, 5)["ms"]
    own, goal = ms.pop(_OWN), "Under 3% slower"
    what, met = "A decode step beside transfers", own < 1.03 * ms["alone"]
    return Cell(what, "ms", own, limits=ms, goal=goal, met=met, less_is_better=True)


def _staging() -> Cell:
    work = Workload.of(cases.LONGEST, device())
    with tempfile.TemporaryDirectory() as folder, Store(folder, work.tier_bytes, disk=0) as store:
        with peak_memory() as peak:
            bound = Bound(store, work)
            bound.save()
            bound.load()
        work.verify()
    what = f"GPU memory to save and load {work.bytes >> 20:,} MiB"
    return Cell.at_most(_STAGING_MIB, "MiB", what, peak[0] / 2**20)


def _near_limit(what: str, own: float, limits: dict[str, float]) -> Cell:
    return Cell(what, "GB/s", own, limits=limits, met=own >= _SHARE * max(limits.values()))
