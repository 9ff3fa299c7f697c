"""vLLM alone, with kvkeep and with LMCache, each as its own server, for the `vllm_*` benchmarks."""

import json
import random
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import envs
from benchmarks.report import Cell, progress
from benchmarks.vllm_server import Server

ALONE, KVKEEP, LMCACHE = "vLLM alone", "kvkeep", "LMCache"
ALL = (ALONE, KVKEEP, LMCACHE)

# In float32, because a CPU without bfloat16 instructions takes ten times as long over that.
_SERVE = "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32"
_BYTES_A_TOKEN = 30 * 3 * 64 * 2 * 4
# The worker runs in the engine's process, as with one GPU. Otherwise the engine spins while it
# waits, which on two cores makes times vary twofold.
_ONE_WORKER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_SETTLING = 0.3  # seconds


class Reply(NamedTuple):
    first_token_ms: float
    cached: int
    tokens: list[int]


def prompt(seed: object, tokens: int) -> list[int]:
    return random.Random(str(seed)).choices(range(1000, 40000), k=tokens)


def ask(server: Server, prompt: Sequence[int], tokens: int = 1) -> Reply:
    options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"model": "model", "prompt": prompt, "max_tokens": tokens} | options | stream
    started = time.perf_counter()
    with server.open("/v1/completions", **body) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    *steps, end = (json.loads(line.removeprefix(b"data: ")) for _, line in lines)
    return Reply(
        (lines[0][0] - started) * 1000,
        end["usage"]["prompt_tokens_details"]["cached_tokens"],
        [token for step in steps for token in step["choices"][0]["token_ids"]],
    )


def settle() -> None:
    """Between two contenders' turns. Background saves end in this time too."""
    time.sleep(_SETTLING)


def empty_own_cache(server: Server) -> None:
    while not server.reset():  # LMCache holds blocks until a later step
        ask(server, [1])


def warm_row(what: str, ms: dict[str, float]) -> Cell:
    """The goal is to be at most half as far above the floor as LMCache, or else below both."""
    ours, theirs = (ms[name] - ms[ALONE] for name in (KVKEEP, LMCACHE))
    goal = (
        "≤ half of LMCache's time above the floor" if theirs > 0 else "≤ LMCache (below the floor)"
    )
    peers, floor = {LMCACHE: ms[LMCACHE]}, {"vLLM's own hit": ms[ALONE]}
    return Cell(what, "ms", ms[KVKEEP], peers, floor, goal, ours <= min(theirs / 2, theirs))


@contextmanager
def serving(
    folder: Path, own_tokens: dict[str, int], *, memory_mib: int = 1024, lmcache_disk: bool = False
) -> Iterator[dict[str, Server]]:
    """Starts the contenders named in `own_tokens`, with that much room in vLLM's own cache.

    kvkeep always writes to disk too, as it does by default.
    """
    with ExitStack() as stack:
        servers = {}
        for name, tokens in own_tokens.items():
            room = f"--kv-cache-memory-bytes {tokens * _BYTES_A_TOKEN}"
            command = f"{_SERVE} {room} --max-model-len {min(tokens - 128, 4096)}".split()
            if name == KVKEEP:
                command = ["kvkeep", "run", *command]
            elif name == LMCACHE:
                port = stack.enter_context(_lmcache_server(folder, memory_mib, lmcache_disk))
                command += ["--kv-transfer-config", _lmcache_connector(port)]
            store = {"KVKEEP_DIR": str(folder / "kvkeep"), "KVKEEP_MEMORY": f"{memory_mib}MiB"}
            servers[name] = Server(command, folder / f"{name}.log", **store | _ONE_WORKER)
            stack.push(servers[name])
        stack.callback(lambda: [server.terminate() for server in servers.values()])
        for name, server in servers.items():
            server.wait_until_ready()
            progress(f"{name} is up")
        for _ in range(2):  # the first prefill, save and load each have one-off costs
            for server in servers.values():
                empty_own_cache(server)
                ask(server, prompt("warm-up", 260))
            settle()
        yield servers


@contextmanager
def _lmcache_server(folder: Path, memory_mib: int, disk: bool) -> Iterator[int]:
    port = envs.free_port()
    command = (
        f"lmcache server --host 127.0.0.1 --port {port} --http-host 127.0.0.1"
        f" --http-port {envs.free_port()} --l1-size-gb {memory_mib / 1024} --no-l1-use-lazy"
        " --eviction-policy LRU --supported-transfer-mode engine_driven"
        f" --shm-name lmcache_{port} --disable-observability"
    ).split()
    if disk:
        files = {"type": "fs_native", "base_path": str(folder / "lmcache")}
        command += ["--l2-adapter", json.dumps(files)]
    with (
        (folder / "lmcache-server.log").open("w") as log,
        subprocess.Popen(command, env=envs.variables("vllm"), stdout=log, stderr=log) as process,
    ):
        try:
            yield port
        finally:
            process.terminate()


def _lmcache_connector(port: int) -> str:
    config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
        },
    }
    return json.dumps(config)
