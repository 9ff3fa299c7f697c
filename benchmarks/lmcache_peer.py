"""LMCache on the workload, in `.envs/vllm`. Each line of input names a mode, and gets one round.

mp      `lmcache server`, driven by the adapters of LMCache's vLLM connector: all its own code.
engine  Its in-process engine, which has no copier for the CPU and is lent a one-pass one.

A load is a lookup and a retrieve. A disk save ends when all bytes are in files, which LMCache
leaves in the page cache.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import redis
import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.cache_engine import LMCacheEngineBuilder
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.metadata import LMCacheMetadata

from benchmarks.envs import free_port
from benchmarks.servers import AWS, HOST, bare_bucket
from benchmarks.workload import BLOCK_TOKENS, HEAD_SIZE, HEADS, LAYERS, Workload, drop_page_cache

_MODEL = "llama-3-8b-shape"
_CHUNK_TOKENS = 256  # LMCache's default


class Engine:
    def __init__(self, stack: ExitStack, work: Workload, folder: Path | None) -> None:
        self._work, pool = work, work.tier_bytes / 2**30
        disk = {"local_disk": str(folder), "max_local_disk_size": 100 * pool} if folder else {}
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=_CHUNK_TOKENS, local_cpu=not folder, max_local_cpu_size=pool, **disk
        )
        metadata = LMCacheMetadata(
            _MODEL,
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=torch.bfloat16,
            kv_shape=(LAYERS, 2, _CHUNK_TOKENS, HEADS, HEAD_SIZE),
            chunk_size=_CHUNK_TOKENS,
        )
        self._engine = LMCacheEngineBuilder.get_or_create(
            _MODEL, config, metadata, _Copier(work), lambda *_: None, lambda value, _: value
        )
        stack.callback(LMCacheEngineBuilder.destroy, _MODEL)
        self._engine.post_init()

    def save(self) -> None:
        self._engine.store(self._work.tokens, blocks=self._work.source)

    def load(self) -> None:
        self._engine.lookup(self._work.tokens)
        self._engine.retrieve(self._work.tokens, blocks=self._work.target)

    def leave_on_disk(self) -> None:
        _wait_for(lambda: self._engine.lookup(self._work.tokens) == self._work.length)

    def forget(self) -> None:
        self._engine.clear(self._work.tokens)


class _Copier:
    """The part of LMCache's `GPUConnectorInterface` that its engine calls."""

    def __init__(self, work: Workload) -> None:
        self._words = work.words

    def batched_from_gpu(self, *chunks: list, blocks: list[int], **_: object) -> None:
        for layer, index, piece in self._pieces(chunks, blocks):
            torch.index_select(layer, 0, index, out=piece)

    def batched_to_gpu(self, *chunks: list, blocks: list[int], **_: object) -> None:
        for layer, index, piece in self._pieces(chunks, blocks):
            layer.index_copy_(0, index, piece)

    def _pieces(self, chunks: tuple, blocks: list[int]) -> Iterator[tuple[torch.Tensor, ...]]:
        for chunk, start, end in zip(*chunks, strict=True):
            index = torch.tensor(blocks[start // BLOCK_TOKENS : end // BLOCK_TOKENS])
            pieces = chunk.tensor.view(LAYERS, len(index), -1).view(torch.int64)
            for layer, piece in zip(self._words, pieces, strict=True):
                yield layer, index, piece


class Server:
    def __init__(
        self, stack: ExitStack, work: Workload, folder: Path | None, remote: dict | None = None
    ) -> None:
        self._work, port, self._http_port = work, free_port(), free_port()
        command = (
            f"lmcache server --host 127.0.0.1 --port {port} --http-host 127.0.0.1"
            f" --http-port {self._http_port} --l1-size-gb {work.tier_bytes / 2**30}"
            " --no-l1-use-lazy --eviction-policy LRU --supported-transfer-mode engine_driven"
            f" --shm-name lmcache_{port} --disable-observability --chunk-size {_CHUNK_TOKENS}"
        ).split()
        if folder:
            command += ["--l2-adapter", json.dumps({"type": "fs_native", "base_path": str(folder)})]
        if remote:
            command += ["--l2-adapter", json.dumps(remote)]
        self._process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        stack.callback(self._process.terminate)
        _wait_for(self._status, pause=0.1)

        url = f"tcp://127.0.0.1:{port}"
        one_rank = adapters.ParallelStrategy(
            mla_only=False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1
        )
        common = (zmq.Context.instance(), _MODEL, BLOCK_TOKENS, one_rank)
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common)
        stack.callback(self._scheduler.shutdown)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, *common)
        stack.callback(self._worker.shutdown)
        layers = {f"layer.{number}": layer for number, layer in enumerate(work.layers)}
        self._worker.register_kv_caches(layers, layout_hints={"kv_layout": "NHD"})

    def save(self) -> None:
        self._transfer(self._worker.submit_store_request, uuid.uuid4().hex, self._work.source)

    def load(self) -> None:
        request = uuid.uuid4().hex
        self._scheduler.maybe_submit_lookup_request(request, self._work.tokens)
        _wait_for(lambda: self._scheduler.check_lookup_result(request) is not None, pause=0.0002)
        self._transfer(self._worker.submit_retrieve_request, request, self._work.target)
        self._scheduler.cleanup_lookup_result(request)

    def leave_on_disk(self) -> None:
        def emptied() -> bool:
            self._scheduler.reset_cache()  # memory only, and not what is still in use
            return self._status()["storage_manager"]["l1_manager"]["total_object_count"] == 0

        _wait_for(emptied, pause=0.02)

    forget = leave_on_disk

    def _transfer(self, submit: Callable[..., None], request: str, blocks: list[int]) -> None:
        """On the CPU, the copy is complete when `submit` returns."""
        operation = adapters.LoadStoreOp(self._work.tokens, [blocks], 0, self._work.length)
        submit(request, operation, None)
        self._worker.get_finished(set())

    def _status(self) -> dict:
        if self._process.poll() is not None:
            raise RuntimeError("the LMCache server has ended")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError):
            return json.load(direct.open(f"http://127.0.0.1:{self._http_port}/status", timeout=10))
        return {}


def _round_trip(cache: Engine | Server, work: Workload, folder: Path | None) -> dict[str, float]:
    def files() -> list[Path]:
        return [p for p in folder.iterdir() if p.suffix != ".tmp" and p.is_file()] if folder else []

    def save() -> None:
        cache.save()
        if folder:
            _wait_for(lambda: sum(path.stat().st_size for path in files()) >= work.bytes)

    saved = work.timed_save(save)
    if folder:
        cache.leave_on_disk()
        drop_page_cache(folder)
    loaded = work.timed_load(cache.load)
    cache.forget()
    for path in files():
        path.unlink()
    return {"save": saved, "load": loaded}


def _remote_round_trip(
    cache: Server, work: Workload, objects: Callable[[], int]
) -> dict[str, float]:
    def save() -> None:
        cache.save()
        _wait_for(lambda: objects() >= work.length // _CHUNK_TOKENS)

    saved = work.timed_save(save)
    cache.leave_on_disk()
    loaded = work.timed_load(cache.load)
    cache.forget()
    return {"save": saved, "load": loaded}


def _remote(url: str) -> tuple[dict, Callable[[], int]]:
    """LMCache's adapter for one of `benchmarks.servers`, and a count of the objects there."""
    port = int(url.rpartition(":")[2])
    if url.startswith("redis"):
        return {"type": "resp", "host": HOST, "port": port}, redis.Redis(HOST, port).dbsize
    bucket = bare_bucket(url)
    adapter = {"type": "s3", "s3_endpoint": f"{HOST}:{port}", "s3_region": AWS["AWS_REGION"]}
    adapter |= {"disable_tls": True, "s3_prefer_http2": False}
    adapter |= {name.lower(): value for name, value in AWS.items() if "ACCESS" in name}
    return adapter, lambda: len(bucket.list_with_delimiter()["objects"])


def _wait_for(condition: Callable[[], object], pause: float = 0.005) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("LMCache does not answer")
        time.sleep(pause)


def _keep_freed_memory() -> None:
    """As tcmalloc would. Otherwise page faults on LMCache's buffers dominate its saves."""
    trim_threshold, mmap_max = -1, -4  # from <malloc.h>
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def main(answers_fd: str, tier: str, tokens: str) -> None:
    work = Workload(int(tokens))
    _keep_freed_memory()
    with ExitStack() as stack, os.fdopen(int(answers_fd), "w") as answers:
        modes = {}
        if "://" in tier:
            adapter, objects = _remote(tier)
            modes["mp"] = partial(
                _remote_round_trip, Server(stack, work, None, adapter), work, objects
            )
        for name, mode in {} if modes else {"mp": Server, "engine": Engine}.items():
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder = scratch if tier == "disk" else None
            modes[name] = partial(_round_trip, mode(stack, work, folder), work, folder)
        print("null", file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(modes[line.strip()]()), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
