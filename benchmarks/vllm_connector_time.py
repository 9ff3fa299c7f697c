"""Prints the CPU seconds of each call to the connector as JSON. It runs in `.envs/vllm`."""

import inspect
import json
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvkeep.engines.vllm.connector import KVKeepConnector
from tests.integration.vllm import models, rig

_STEPS = 24
_spent: Counter[str] = Counter()


def _timed(name: str, method: Callable) -> Callable:
    def call(*args: object, **kwargs: object) -> object:
        began = time.thread_time()
        result = method(*args, **kwargs)
        _spent[name] += time.thread_time() - began
        return result

    return call


def _during(action: Callable[[], object]) -> dict[str, float]:
    _spent.clear()
    action()
    return dict(_spent)


def main(folder: str, tokens: int, layers: int, rounds: int) -> None:
    os.environ["KVKEEP_DIR"] = str(Path(folder, "store"))
    for name, method in list(vars(KVKeepConnector).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(KVKeepConnector, name, _timed(name, method))
    sizes = {"max_model_len": 4096, "max_num_batched_tokens": 4096}
    config = rig.configure(models.llama(Path(folder, "model")), **sizes)
    engine, samples = rig.Engine(config, [rig.FULL] * layers, blocks=600), defaultdict(list)

    def serve(prompt: list[int], *, hits: bool) -> None:
        engine.add(prompt)
        engine.drain()
        if (list(engine.computed.values())[-1] < len(prompt)) != hits:
            raise AssertionError(f"a request should {'' if hits else 'not '}have hit")

    for seed in range(rounds):
        prompt = models.prompt(seed, tokens)
        for case in ("miss", "hit"):
            # Emptying vLLM's cache makes kvkeep check the weights, which no request should pay for.
            engine.hit(models.prompt(f"{seed} {case}", 20))
            samples[case].append(_during(partial(serve, prompt, hits=case == "hit")))
    engine.add(prompt, _STEPS)
    samples["step"] = [_during(engine.step) for _ in range(_STEPS)]
    engine.drain()
    engine.close()
    print(json.dumps(samples))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
