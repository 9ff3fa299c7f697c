"""Time to first token in vLLM for a prompt that is in memory, but not in vLLM's own cache."""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import vllm_contenders as vllm
from benchmarks.report import Cell, progress

_LENGTHS = (1000, 1024, 1900, 2000, 2048)
_ROUNDS, _REPEATS = 3, 3


def run() -> list[Cell]:
    prompt, samples = vllm.prompt("warm", max(_LENGTHS)), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        vllm.serving(Path(folder), dict.fromkeys(vllm.ALL, 4096)) as servers,
    ):
        for server in servers.values():
            vllm.ask(server, prompt)
        for _ in range(_ROUNDS):
            for name, server in servers.items():
                vllm.settle()
                for length in _LENGTHS * _REPEATS:
                    if name != vllm.ALONE:
                        vllm.empty_own_cache(server)
                    reply = vllm.ask(server, prompt[:length])
                    progress(f"{name}, {length} tokens: {reply}")
                    samples[length, name].append(reply.first_token_ms)
    return [
        vllm.warm_row(
            f"First token, {length:,} tokens from memory",
            {name: statistics.median(samples[length, name]) for name in vllm.ALL},
        )
        for length in _LENGTHS
    ]
