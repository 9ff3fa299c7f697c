"""LMCache's two modes, in `.envs/vllm`. A load is a lookup and a retrieve."""

import json
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.cache_engine import LMCacheEngineBuilder
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.metadata import LMCacheMetadata

from benchmarks.envs import free_port
from benchmarks.peers import lmcache_command
from benchmarks.workload import Request, Workload

CHUNK_TOKENS = 256  # LMCache's default
_MODEL = "benchmark"


class Server:
    def __init__(self, stack: ExitStack, size: int, adapter: dict | None) -> None:
        port, self._http_port = free_port(), free_port()
        self.url = f"tcp://127.0.0.1:{port}"
        command = lmcache_command(port, self._http_port, size, adapter)
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        stack.callback(process.terminate)
        wait_for(lambda: process.poll() is not None or self._status(), pause=0.1)
        if process.poll() is not None:
            raise RuntimeError("the LMCache server has ended")

    def objects_in_memory(self) -> int:
        return self._status()["storage_manager"]["l1_manager"]["total_object_count"]

    def _status(self) -> dict:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError):
            return json.load(direct.open(f"http://127.0.0.1:{self._http_port}/status", timeout=10))
        return {}


class Client:
    """The adapters of LMCache's vLLM connector: all its own code."""

    def __init__(self, stack: ExitStack, work: Workload, server: Server) -> None:
        self._work, self._server = work, server
        one_rank = adapters.ParallelStrategy(
            mla_only=False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1
        )
        model = f"{_MODEL}-{uuid.uuid4().hex}"  # the server remembers a layout by this name
        common = (zmq.Context.instance(), model, work.block_tokens, one_rank)
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([server.url], *common)
        stack.callback(self._scheduler.shutdown)
        self._worker = adapters.LMCacheMPWorkerAdapter(server.url, *common)
        stack.callback(self._worker.shutdown)
        layers = {f"layer.{number}": layer for number, layer in enumerate(work.layers)}
        self._worker.register_kv_caches(layers, layout_hints={"kv_layout": "NHD"})

    def begin_save(self, request: Request) -> None:
        submit = self._worker.submit_store_request
        self._transfer(submit, uuid.uuid4().hex, request.tokens, request.source)

    def load(self, requests: Sequence[Request] = ()) -> None:
        named = {uuid.uuid4().hex: request for request in requests or self._work.requests}
        for name, request in named.items():
            self._scheduler.maybe_submit_lookup_request(name, request.tokens)
        for name, request in named.items():
            wait_for(lambda n=name: self._scheduler.check_lookup_result(n) is not None, 0.0002)
            submit = self._worker.submit_retrieve_request
            self._transfer(submit, name, request.tokens, request.target)
            self._scheduler.cleanup_lookup_result(name)

    def leave_on_disk(self) -> None:
        def emptied() -> bool:
            self._scheduler.reset_cache()  # memory only, and not what is still in use
            return not self._server.objects_in_memory()

        wait_for(emptied, pause=0.02)

    forget = leave_on_disk

    def _transfer(self, submit: Callable, name: str, tokens: list[int], blocks: list[int]) -> None:
        """On the CPU, the copy is complete when `submit` returns."""
        submit(name, adapters.LoadStoreOp(tokens, [blocks], 0, len(tokens)), None)
        self._worker.get_finished(set())


class Engine:
    """LMCache's in-process engine, which has no copier for the CPU and is lent a one-pass one."""

    def __init__(self, stack: ExitStack, work: Workload, folder: Path | None) -> None:
        self._work, pool, shape = work, work.tier_bytes / 2**30, work.shape
        disk = {"local_disk": str(folder), "max_local_disk_size": 100 * pool} if folder else {}
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK_TOKENS, local_cpu=not folder, max_local_cpu_size=pool, **disk
        )
        metadata = LMCacheMetadata(
            _MODEL,
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=torch.bfloat16,
            kv_shape=(shape.layers, 2, CHUNK_TOKENS, shape.heads, shape.width // 2),
            chunk_size=CHUNK_TOKENS,
        )
        self._engine = LMCacheEngineBuilder.get_or_create(
            _MODEL, config, metadata, _Copier(work), lambda *_: None, lambda value, _: value
        )
        stack.callback(LMCacheEngineBuilder.destroy, _MODEL)
        self._engine.post_init()

    def begin_save(self, request: Request) -> None:
        self._engine.store(request.tokens, blocks=request.source)

    def load(self) -> None:
        self._engine.lookup(self._work.tokens)
        self._engine.retrieve(self._work.tokens, blocks=self._work.target)

    def leave_on_disk(self) -> None:
        wait_for(lambda: self._engine.lookup(self._work.tokens) == self._work.length)

    def forget(self) -> None:
        self._engine.clear(self._work.tokens)


class _Copier:
    """The part of LMCache's `GPUConnectorInterface` that its engine calls."""

    def __init__(self, work: Workload) -> None:
        self._words, self._block = work.words, work.block_tokens

    def batched_from_gpu(self, *chunks: list, blocks: list[int], **_: object) -> None:
        for layer, index, piece in self._pieces(chunks, blocks):
            torch.index_select(layer, 0, index, out=piece)

    def batched_to_gpu(self, *chunks: list, blocks: list[int], **_: object) -> None:
        for layer, index, piece in self._pieces(chunks, blocks):
            layer.index_copy_(0, index, piece)

    def _pieces(self, chunks: tuple, blocks: list[int]) -> Iterator[tuple[torch.Tensor, ...]]:
        for chunk, start, end in zip(*chunks, strict=True):
            index = torch.tensor(blocks[start // self._block : end // self._block])
            pieces = chunk.tensor.view(len(self._words), len(index), -1).view(torch.int64)
            for layer, piece in zip(self._words, pieces, strict=True):
                yield layer, index, piece


def wait_for(condition: Callable[[], object], pause: float = 0.005) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("LMCache does not answer")
        time.sleep(pause)
