"""The peers as contenders. Each runs in its engine's environment."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks import envs
from benchmarks.contest import Round
from benchmarks.report import progress
from benchmarks.workload import THREADS

LMCACHE = "LMCache"
LMCACHE_LENT_A_COPIER = "LMCache engine"


@contextmanager
def lmcache(tier: str, tokens: int) -> Iterator[dict[str, Round]]:
    """LMCache's two modes, which sit idle between their turns."""
    progress("starting LMCache")
    variables = envs.variables("vllm", OMP_NUM_THREADS=str(THREADS), LMCACHE_LOG_LEVEL="ERROR")
    reading, writing = os.pipe()
    command = [envs.python("vllm"), "-m", "benchmarks.lmcache_peer", writing, tier, tokens]
    with (
        open(reading) as answers,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            list(map(str, command)),
            env=variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[writing],
            text=True,
        ) as process,
    ):
        os.close(writing)

        def answer() -> Any:
            if line := answers.readline():
                return json.loads(line)
            process.wait()
            log.seek(0)
            raise RuntimeError(f"LMCache failed:\n{log.read()[-4000:]}")

        def turn(mode: str) -> Any:
            print(mode, file=process.stdin, flush=True)
            return answer()

        answer()  # so that its start slows nobody else's turn
        yield {LMCACHE: partial(turn, "mp"), LMCACHE_LENT_A_COPIER: partial(turn, "engine")}


def sglang_file(page_tokens: int, tokens: int, rounds: int) -> dict[str, float]:
    """The medians of SGLang's `file` back end, which makes all its rounds in one go."""
    progress(f"running SGLang's file back end with pages of {page_tokens} tokens")
    options = {"backend": "file", "page-size": page_tokens, "tokens": tokens, "reps": rounds}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    figures = envs.run_script("sglang", "benchmarks.sglang_hicache", *arguments)
    return {"save": figures["set_gbps"], "load": figures["get_cold_gbps"]}
