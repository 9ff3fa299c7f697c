"""What the remote benchmarks share. Servers and clients compete for the same cores."""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from benchmarks import peers, servers
from benchmarks.bound import Bound
from benchmarks.cases import Case
from benchmarks.contest import Round, medians
from benchmarks.limits import THREADS
from benchmarks.report import Cell
from benchmarks.workload import Workload
from kvkeep import Store

_ROUNDS = 3


@contextmanager
def machine(url: str, work: Workload, **settings: object) -> Iterator[Store]:
    """Without a disk tier, whose writes would be timed too."""
    os.environ.update(servers.AWS)
    settings = {"memory": work.tier_bytes, "disk": 0} | settings
    with tempfile.TemporaryDirectory() as folder, Store(folder, remote=url, **settings) as store:
        yield store


def throughput(
    name: str, server: servers.Server, work: Workload, size: int, put: Callable, get: Callable
) -> list[Cell]:
    """`put` and `get` are a bare client's, which moves values of `size` and checks nothing."""
    url = server.with_options("timeout=20s")

    def on_an_empty_server(turn: Round) -> Round:
        return lambda: (server.flush(), turn())[1]

    def own(writer: Store, reader: Store) -> dict[str, float]:
        saved = work.timed_save(Bound(writer, work).save)
        return {"save": saved, "load": work.timed_load(Bound(reader, work).load)}

    def bare(threads: int) -> dict[str, float]:
        values = np.asarray(work.words).reshape(-1).view(np.uint8)[: work.bytes].reshape(-1, size)
        names = [f"bare/{number}" for number in range(len(values))]
        with ThreadPoolExecutor(threads) as pool:
            saved = work.rate(lambda: list(pool.map(put, names, (value.data for value in values))))
            return {"save": saved, "load": work.rate(lambda: list(pool.map(get, names)))}

    limits = {f"bare client, {n} threads": partial(bare, n) for n in (THREADS, 8)}
    work.servers = [process.pid for process in server.processes]
    with (
        peers.lmcache(server.url, work.tier_bytes) as host,
        host.rounds(Case(name, tokens=work.length)) as lmcache,
        machine(url, work) as writer,
        machine(url, work) as reader,
    ):
        turns = {peers.KVKEEP: partial(own, writer, reader)} | lmcache | limits
        results = medians({n: on_an_empty_server(t) for n, t in turns.items()}, _ROUNDS)
    cells = []
    for measure, figures in results.items():
        ours, bare_client = figures[peers.KVKEEP], max(map(figures.get, limits))
        others = {peers.LMCACHE: figures[peers.LMCACHE]}, {"bare client": bare_client}
        profile = f"{ours.profile}. The bare client: {bare_client.profile}"
        cells.append(Cell.against(measure.capitalize(), "GB/s", ours, *others, profile=profile))
    return cells
