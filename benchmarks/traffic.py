"""Kinds of traffic, generated. A request is its blocks' ids, as in Mooncake's traces."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator

from kvkeep.simulator.replay import Trace

BLOCK_TOKENS = 512
Requests = Iterator[list[int]]


class Source:
    """Randomness, and blocks that no request has had."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._ids = itertools.count()

    def blocks(self, count: int) -> list[int]:
        return list(itertools.islice(self._ids, count))

    def about(self, median: float, spread: float = 0.7) -> list[int]:
        return self.blocks(round(median * self.random.lognormvariate(0, spread)))


def chat(source: Source) -> Requests:
    """People who think between turns. Most leave after the first, and few after the fifth."""
    system, rng = source.blocks(1), source.random
    waiting: list[tuple[float, int, list[int]]] = []
    for now in itertools.count():
        if waiting and waiting[0][0] <= now:
            _, turn, prompt = heapq.heappop(waiting)
            prompt = prompt + source.about(1)
        else:
            turn, prompt = 0, system + source.about(8, 1)
        if rng.random() < min(0.3 + 0.15 * turn, 0.8):
            heapq.heappush(waiting, (now + 100 * rng.lognormvariate(0, 1), turn + 1, prompt))
        yield prompt


def agents(source: Source) -> Requests:
    """Two dozen at a time, each adding a tool's output a step, until it ends or compacts."""
    tools, rng = [source.blocks(8) for _ in range(3)], source.random
    running = [rng.choice(tools) + source.about(3) for _ in range(24)]
    while True:
        agent = rng.randrange(len(running))
        yield running[agent]
        if rng.random() < 0.06 or len(running[agent]) > 120:
            running[agent] = rng.choice(tools) + source.about(3)
        else:
            running[agent] = running[agent] + source.about(2)


def retrieval(source: Source) -> Requests:
    """Two documents, some far more popular than others, and then a question."""
    system, rng = source.blocks(2), source.random
    sizes = [rng.randint(3, 20) for _ in range(1000)]
    popularity = list(itertools.accumulate(1 / rank for rank in range(1, len(sizes) + 1)))
    known: dict[tuple[int, ...], list[int]] = {}
    while True:
        first, second = rng.choices(range(len(sizes)), cum_weights=popularity, k=2)
        prompt = list(system)
        for path in ((first,), (first, second)):
            prompt += known.setdefault(path, source.blocks(sizes[path[-1]]))
        yield prompt + source.about(1)


def loop(source: Source) -> Requests:
    """An evaluation that goes over the same prompts again and again."""
    return itertools.cycle([source.blocks(1) + source.about(10) for _ in range(150)])


def scans(source: Source) -> Requests:
    """Agents, interrupted by batch jobs that never repeat a prompt."""
    steady = agents(source)
    while True:
        yield from itertools.islice(steady, 400)
        yield from (source.about(20) for _ in range(200))


def bursts(source: Source) -> Requests:
    """A few questions about one document, and then never again: the best case for LRU."""
    rng = source.random
    recent = [source.about(15) for _ in range(200)]
    while True:
        if rng.random() < 0.3:
            recent = [source.about(15), *recent[:-1]]
        yield recent[min(int(rng.expovariate(1 / 12)), len(recent) - 1)] + source.about(1)


def shift(source: Source) -> Requests:
    """One kind of traffic after another, without warning."""
    for kind in itertools.cycle((retrieval, agents, loop, bursts, chat)):
        yield from itertools.islice(kind(source), 1200)


KINDS: dict[str, Callable[[Source], Requests]] = {
    kind.__name__: kind for kind in (chat, agents, retrieval, loop, scans, bursts, shift)
}


def generate(kind: str, requests: int, seed: int = 0) -> list[list[int]]:
    return list(itertools.islice(KINDS[kind](Source(seed)), requests))


def trace(kind: str, requests: int, seed: int = 0) -> Trace:
    prompts = generate(kind, requests, seed)
    return Trace(prompts, BLOCK_TOKENS, BLOCK_TOKENS * sum(map(len, prompts)))
