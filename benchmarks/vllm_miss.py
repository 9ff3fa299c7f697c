"""vLLM's throughput when no prompt ever comes twice, so that a cache is only a cost."""

import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import contest
from benchmarks import vllm_contenders as vllm
from benchmarks.report import Cell
from benchmarks.vllm_server import Server

_LENGTHS, _ANSWER = (256, 300, 400), 8
_SAMPLING = {"max_tokens": _ANSWER, "temperature": 0, "ignore_eos": True}
_ROUNDS = 13
_MEMORY_MIB = 128  # soon full and evicting, as in a server that has run for a while
_seeds = itertools.count()


def _round(server: Server) -> dict[str, float]:
    prompts = [vllm.prompt(next(_seeds), length) for length in _LENGTHS]
    vllm.settle()
    started = time.perf_counter()
    server.post("/v1/completions", model="model", prompt=prompts, **_SAMPLING)
    return {"tokens/s": (sum(_LENGTHS) + len(_LENGTHS) * _ANSWER) / (time.perf_counter() - started)}


def run() -> list[Cell]:
    with (
        tempfile.TemporaryDirectory() as folder,
        vllm.serving(
            Path(folder), dict.fromkeys(vllm.ALL, 4096), memory_mib=_MEMORY_MIB
        ) as servers,
    ):
        rounds = {name: partial(_round, server) for name, server in servers.items()}
        speed = contest.medians(rounds, _ROUNDS)["tokens/s"]
    return [
        Cell(
            "Throughput when nothing hits",
            "tokens/s",
            speed[vllm.KVKEEP],
            {vllm.LMCACHE: speed[vllm.LMCACHE]},
            {vllm.ALONE: speed[vllm.ALONE]},
            "within 2% of vLLM alone",
            speed[vllm.KVKEEP] >= 0.98 * speed[vllm.ALONE],
        )
    ]
