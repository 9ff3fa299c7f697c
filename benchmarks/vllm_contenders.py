"""vLLM alone, with kvkeep and with LMCache, each as its own server."""

import json
import random
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import envs
from benchmarks.peers import KVKEEP, LMCACHE, lmcache_command
from benchmarks.profiles import seconds
from benchmarks.report import number, progress
from benchmarks.vllm_server import Server

ALONE = "vLLM alone"

# In float32, because a CPU without bfloat16 instructions takes ten times as long over that.
_BYTES_A_TOKEN = 30 * 3 * 64 * 2 * 4
_SERVE = (
    "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --max-model-len 4096"
    f" --kv-cache-memory-bytes {8192 * _BYTES_A_TOKEN}"
)
_MEMORY_MIB = 512
_GREEDY = {"temperature": 0, "ignore_eos": True}
# The worker runs in the engine's process, as with one GPU. Otherwise the engine spins while it
# waits, which on two cores makes times vary twofold.
_ONE_WORKER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_SETTLING = 0.3  # seconds
_REPORTING = 1.2  # seconds, within which a process reports its metrics


class Reply(NamedTuple):
    first_token_ms: float
    cached: int
    tokens: list[int]


def prompt(seed: object, tokens: int) -> list[int]:
    return random.Random(str(seed)).choices(range(1000, 40000), k=tokens)


def ask(server: Server, prompt: Sequence[int], tokens: int = 1) -> Reply:
    options = _GREEDY | {"return_token_ids": True}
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


def finish(server: Server, prompts: list[list[int]], tokens: int = 1) -> float:
    """The ms until all of them are answered."""
    body = {"model": "model", "prompt": prompts, "max_tokens": tokens} | _GREEDY
    return seconds(lambda: server.post("/v1/completions", **body)) * 1e3


def crowd_out(name: str, server: Server) -> None:
    """Empties vLLM's own prefix cache, but for the floor."""
    while name != ALONE and not server.reset():  # LMCache holds blocks until a later step
        ask(server, [1])
    ask(server, [1])  # after a reset, kvkeep reads the weights again, which eviction does not cost


@contextmanager
def transfers(server: Server) -> Iterator[list[str]]:
    """Leaves in its list how long kvkeep's saves and loads took meanwhile, by its own metrics."""
    before, notes = _transfer_totals(server), []
    yield notes
    totals = _transfer_totals(server) - before
    for (kind, total), count in totals.items():
        if total == "count":
            notes.append(f"kvkeep's {kind} takes {number(totals[kind, 'sum'] / count * 1e3)} ms")


def _transfer_totals(server: Server) -> Counter[tuple[str, str]]:
    time.sleep(_REPORTING)
    totals: Counter[tuple[str, str]] = Counter()
    for family in text_string_to_metric_families(server.get("/metrics")):
        for name, labels, value, *_ in family.samples:
            if family.name == "kvkeep_transfer_seconds":
                totals["{tier} {operation}".format(**labels), name.rpartition("_")[2]] += value
    return totals


class Contender(Server):
    """With whatever else must end when it does."""

    def __init__(self, name: str, folder: Path) -> None:
        self._companions, command = ExitStack(), _SERVE.split()
        if name == KVKEEP:
            command = ["kvkeep", "run", *command]
        elif name == LMCACHE:
            port = self._companions.enter_context(_lmcache_server(folder))
            command += ["--kv-transfer-config", _lmcache_connector(port)]
        store = {"KVKEEP_DIR": str(folder / "kvkeep"), "KVKEEP_MEMORY": f"{_MEMORY_MIB}MiB"}
        super().__init__(command, folder / f"{name}.log", **store | _ONE_WORKER)

    def stop(self) -> int:
        with self._companions:
            return super().stop()


def stop(servers: Mapping[str, Server], names: Iterable[str]) -> None:
    for end in (Contender.terminate, Contender.stop):
        for name in names:
            end(servers[name])


@contextmanager
def serving(folder: Path, names: Sequence[str]) -> Iterator[dict[str, Server]]:
    servers = {}
    try:
        for name in names:
            servers[name] = Contender(name, folder)
        for name, server in servers.items():
            server.wait_until_ready()
            progress(f"{name} is up")
        for _ in range(2):  # the first prefill, save and load each have one-off costs
            for name, server in servers.items():
                crowd_out(name, server)
                ask(server, prompt("warm-up", 260))
            settle()
        yield servers
    finally:
        stop(servers, servers)


@contextmanager
def _lmcache_server(folder: Path) -> Iterator[int]:
    port, files = envs.free_port(), {"type": "fs_native", "base_path": str(folder / "lmcache")}
    command = lmcache_command(port, envs.free_port(), _MEMORY_MIB << 20, files)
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
