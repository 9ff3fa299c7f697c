"""LMCache as a contender, in `.envs/vllm`. One server serves every case."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import redis
import torch

from benchmarks import crew
from benchmarks.allocator import keep_freed_memory
from benchmarks.cases import HEADLINE, Case
from benchmarks.contest import Round
from benchmarks.limits import THREADS
from benchmarks.lmcache_clients import CHUNK_TOKENS, Client, Engine, Server, wait_for
from benchmarks.peers import LMCACHE, LMCACHE_LENT_A_COPIER
from benchmarks.servers import AWS, HOST, bare_bucket
from benchmarks.workload import Workload, drop_page_cache


class Disk:
    """A save ends when all its bytes are in files, which LMCache leaves in the page cache."""

    def __init__(self, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.adapter = {"type": "fs_native", "base_path": str(self.folder)}

    def holds(self, case: Case) -> bool:
        return sum(path.stat().st_size for path in self._files()) >= case.bytes

    def cool(self) -> None:
        drop_page_cache(self.folder)

    def empty(self) -> None:
        for path in self._files():
            path.unlink()

    def _files(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if path.suffix != ".tmp" and path.is_file()]


class Remote:
    """One of `benchmarks.servers`, which the benchmark empties."""

    def __init__(self, url: str) -> None:
        self._url, self._count = url, None
        port = int(url.rpartition(":")[2])
        self.adapter = {"type": "resp", "host": HOST, "port": port}
        if url.startswith("s3"):
            self.adapter = {"type": "s3", "s3_endpoint": f"{HOST}:{port}", "disable_tls": True}
            self.adapter |= {"s3_region": AWS["AWS_REGION"], "s3_prefer_http2": False}
            self.adapter |= {name.lower(): value for name, value in AWS.items() if "ACCESS" in name}

    def holds(self, case: Case) -> bool:
        self._count = self._count or self._counter()  # a client does not survive a fork
        return self._count() >= case.tokens // CHUNK_TOKENS

    def cool(self) -> None:
        pass

    empty = cool

    def _counter(self) -> Callable[[], int]:
        if self._url.startswith("redis"):
            return redis.Redis.from_url(self._url).dbsize
        bucket = bare_bucket(self._url)
        return lambda: len(bucket.list_with_delimiter()["objects"])


def _round_trip(
    case: Case, work: Workload, cache: Client | Engine, tier: Disk | Remote | None
) -> dict[str, float]:
    def save() -> None:
        for request in work.requests:
            cache.begin_save(request)
        if tier:  # asking too often would take its cores, and too seldom would add to its time
            wait_for(partial(tier.holds, case), pause=max(case.bytes / 1e11, 0.001))

    saved = work.timed_save(save)
    if tier:
        crew.once(lambda: (cache.leave_on_disk(), tier.cool()))
    if case.beside_writes:
        figures = {"p99": work.slowest_loads(cache.begin_save, cache.load)}
    else:
        figures = {"save": saved, "load": work.timed_load(cache.load)}
    crew.once(lambda: (cache.forget(), tier and tier.empty()))
    return figures


@contextmanager
def _contender(
    server: Server, tier: Disk | Remote | None, case: Case
) -> Iterator[dict[str, Round]]:
    if case.tokens < CHUNK_TOKENS:
        yield {}
        return
    torch.set_num_threads(max(THREADS // case.processes, 1))  # idle ones would spin
    work = Workload.of(case.all_layers_full())
    keep_freed_memory()
    with ExitStack() as stack:
        rounds = {LMCACHE: partial(_round_trip, case, work, Client(stack, work, server), tier)}
        if case == HEADLINE and not isinstance(tier, Remote):
            own = tier and Disk(stack)
            engine = Engine(stack, work, own and own.folder)
            rounds[LMCACHE_LENT_A_COPIER] = partial(_round_trip, case, work, engine, own)
        yield rounds


def main(name: str, size: str) -> None:
    with ExitStack() as stack:
        tier = Remote(name) if "://" in name else Disk(stack) if name == "disk" else None
        server = Server(stack, int(size), tier and tier.adapter)
        crew.serve(partial(_contender, server, tier))


if __name__ == "__main__":
    main(*sys.argv[2:])
