"""Time to first token in a restarted vLLM, for a prompt that is only on disk."""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import vllm_contenders as vllm
from benchmarks.report import Cell, progress
from benchmarks.workload import drop_page_cache

_LENGTHS = (1000, 1024)
_PROMPTS = 3  # of each length, because a prompt comes from disk only once


def run() -> list[Cell]:
    prompts = [vllm.prompt((n, length), length) for n in range(_PROMPTS) for length in _LENGTHS]
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder, caches = Path(name), dict.fromkeys((vllm.KVKEEP, vllm.LMCACHE), 4096)
        with vllm.serving(folder, caches, lmcache_disk=True) as servers:
            for server in servers.values():
                for prompt in prompts:
                    vllm.ask(server, prompt)
                vllm.settle()
        drop_page_cache(folder)
        with vllm.serving(folder, {vllm.ALONE: 4096} | caches, lmcache_disk=True) as servers:
            own = vllm.prompt("own", max(_LENGTHS))
            vllm.ask(servers[vllm.ALONE], own)
            for contender, server in servers.items():
                vllm.settle()
                for prompt in prompts:
                    if contender != vllm.ALONE:
                        vllm.empty_own_cache(server)
                    reply = vllm.ask(
                        server, own[: len(prompt)] if contender == vllm.ALONE else prompt
                    )
                    progress(f"{contender}, {len(prompt)} tokens: {reply}")
                    samples[len(prompt), contender].append(reply.first_token_ms)
    return [
        vllm.warm_row(
            f"First token, {length:,} tokens from disk after a restart",
            {name: statistics.median(samples[length, name]) for name in vllm.ALL},
        )
        for length in _LENGTHS
    ]
