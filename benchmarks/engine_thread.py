"""The engine's own thread.

The CPU time that kvkeep takes from the thread that drives the model, for a prompt of 4,000 tokens
in blocks of 16 and 32 layers. For vLLM, it is the sum of all calls to the connector, on both the
scheduler's and the worker's side, under vLLM's real scheduler around a toy model. SGLang calls its
storage only from threads of its own, and `generate` waits for its load by design.
"""

import tempfile
import time
from collections import Counter

from benchmarks import envs
from benchmarks.bound import Bound
from benchmarks.cases import Shape
from benchmarks.profiles import Figure, median
from benchmarks.report import Cell, number, sized
from benchmarks.workload import Workload
from kvkeep import Store

_TOKENS, _LAYERS, _ROUNDS = 4000, 32, sized(15, 3)
_A_REQUEST, _A_STEP = 1, 0.2  # ms


def run() -> list[Cell]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = (folder, _TOKENS, _LAYERS, _ROUNDS)
        vllm = envs.run_script("vllm", "benchmarks.vllm_connector_time", *arguments)
    python = _python_api()
    return [
        _cell(_A_REQUEST, "Python API, a request that misses and saves", python["miss"]),
        _cell(_A_REQUEST, "Python API, a request that hits", python["hit"]),
        _cell(_A_REQUEST, "vLLM, a request that misses and saves", vllm["miss"]),
        _cell(_A_REQUEST, "vLLM, a request that hits", vllm["hit"]),
        _cell(_A_STEP, "vLLM, a step with nothing to move", vllm["step"]),
    ]


def _python_api() -> dict[str, list[dict[str, float]]]:
    work, samples = Workload(_TOKENS, shape=Shape(_LAYERS, 1, 64)), {"miss": [], "hit": []}
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        cache = Bound(store, work).cache
        for _ in range(_ROUNDS):
            work.renew()
            for case, move in (("miss", cache.save), ("hit", cache.load)):
                began = time.thread_time()
                cache.lookup(work.tokens)
                asked = time.thread_time()
                moving = move(work.tokens, work.source if case == "miss" else work.target)
                spent = {"lookup": asked - began, move.__name__: time.thread_time() - asked}
                samples[case].append(spent)
                moving.result()
                store.flush()
            work.verify()
    return samples


def _cell(bound: float, what: str, samples: list[dict[str, float]]) -> Cell:
    """Each sample has the seconds by call."""

    def figure(calls: Counter[str]) -> Figure:
        longest = (f"`{name}` {number(spent * 1e3)}" for name, spent in calls.most_common(4))
        return Figure(calls.total() * 1e3, ", ".join(longest))

    return Cell.at_most(bound, "ms", what, median(figure(Counter(own)) for own in samples))
