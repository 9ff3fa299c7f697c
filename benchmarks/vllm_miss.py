"""vLLM's throughput when no prompt ever comes twice, so that a cache is only a cost."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import contest
from benchmarks import vllm_contenders as vllm
from benchmarks.report import Row
from benchmarks.vllm_server import Server

_LENGTHS, _ANSWER = (256, 300, 400), 8
_ROUNDS = 7
_seeds = itertools.count()


def _round(server: Server) -> dict[str, float]:
    prompts = [vllm.prompt(next(_seeds), length) for length in _LENGTHS]
    vllm.settle()
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(partial(vllm.ask, server, tokens=_ANSWER), prompts))
    return {"tokens/s": (sum(_LENGTHS) + len(_LENGTHS) * _ANSWER) / (time.perf_counter() - started)}


def run() -> list[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        vllm.serving(Path(folder), dict.fromkeys(vllm.ALL, 4096)) as servers,
    ):
        rounds = {name: partial(_round, server) for name, server in servers.items()}
        speed = contest.medians(rounds, _ROUNDS)["tokens/s"]
    return [
        Row(
            "Throughput when nothing hits",
            "tokens/s",
            speed[vllm.KVKEEP],
            {vllm.LMCACHE: speed[vllm.LMCACHE]},
            {vllm.ALONE: speed[vllm.ALONE]},
            "within 2% of vLLM alone",
            speed[vllm.KVKEEP] >= 0.98 * speed[vllm.ALONE],
        )
    ]
