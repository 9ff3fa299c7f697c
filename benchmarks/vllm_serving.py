"""vLLM.

vLLM 0.32 for CPUs, through its server, with SmolLM2-135M-Instruct in float32 and the worker in the
engine's process. Both caches have 512 MiB of memory and a disk. Before each timed request, vLLM's
own prefix cache is emptied, as if other users had crowded it out, and an untimed request of one
token pays for that reset. Times are to the first token.

The floor is a hit in that prefix cache, and the goal is half of LMCache's time above it. On a
prompt of whole blocks, both caches compute one token where vLLM computes a block, so they beat the
floor, and the goal is LMCache's time. When nothing hits, the memory tier is full and evicting.

Most of each time is the model computing the tokens after the hit. LMCache hits in chunks of 256
tokens and kvkeep in vLLM's blocks of 128, so where both leave the same tokens, as of 1,900, they
differ by no more than the noise. vLLM's own offloading needs a GPU, and is not measured.
"""

import itertools
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks import vllm_contenders as vllm
from benchmarks.contest import medians
from benchmarks.profiles import Figure, median
from benchmarks.report import Cell, sized
from benchmarks.vllm_contenders import ALONE, KVKEEP, LMCACHE
from benchmarks.vllm_server import Server
from benchmarks.workload import drop_page_cache

Servers = Mapping[str, Server]

_WARM = sized((130, 1000, 1024, 1900, 2000, 2048), (260,))
_ROUNDS, _REPEATS = 3, sized(3, 1)
_AT_ONCE, _EACH = sized(16, 2), 260
_USERS, _TURNS, _ANSWER = sized((4, 4, 16), (1, 2, 2))
_OPENING, _QUESTION = sized((450, 700), (260, 270)), (20, 100)  # tokens, from and to
_UNSEEN, _UNSEEN_ROUNDS = sized((256, 300, 400), (130,)), 9
_ON_DISK, _PROMPTS = sized((1000, 1024), (260,)), sized(3, 1)  # a prompt comes from disk only once


def run() -> list[Cell]:
    stored = {n: [vllm.prompt((n, copy), n) for copy in range(_PROMPTS)] for n in _ON_DISK}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with vllm.serving(folder, (ALONE, KVKEEP, LMCACHE)) as servers:
            cells = [*_from_memory(servers), _at_once(servers), _chat(servers)]
            for cache, prompts in itertools.product((KVKEEP, LMCACHE), stored.values()):
                vllm.finish(servers[cache], prompts)
            nothing_hits = _nothing_hits(servers)
            vllm.stop(servers, (KVKEEP, LMCACHE))
            drop_page_cache(folder)
            with vllm.serving(folder, (KVKEEP, LMCACHE)) as restarted:
                cells += [_from_disk(servers | restarted, prompts) for prompts in stored.values()]
    return [*cells, nothing_hits]


def _from_memory(servers: Servers) -> list[Cell]:
    prompt, cells = vllm.prompt("warm", max(_WARM)), []
    for server in servers.values():
        vllm.ask(server, prompt)
    for length in _WARM:
        hit = partial(_first_token, [prompt[:length]] * _REPEATS)
        cells.append(_warm_cell(f"From memory, {length:,} tokens", servers, hit, _ROUNDS))
    return cells


def _at_once(servers: Servers) -> Cell:
    prompts = [vllm.prompt(("at once", number), _EACH) for number in range(_AT_ONCE)]
    for server in servers.values():
        vllm.finish(server, prompts)

    def hit(name: str, server: Server) -> float:
        vllm.crowd_out(name, server)
        return vllm.finish(server, prompts)

    return _warm_cell(f"{_AT_ONCE} requests of {_EACH} tokens at once, the last", servers, hit, 5)


def _from_disk(servers: Servers, prompts: list[list[int]]) -> Cell:
    vllm.ask(servers[ALONE], prompts[0])
    left = {name: itertools.cycle(prompts[:1] if name == ALONE else prompts) for name in servers}
    return _warm_cell(
        f"From disk after a restart, {len(prompts[0]):,} tokens",
        servers,
        lambda name, server: _first_token([next(left[name])], name, server),
        len(prompts),
    )


def _first_token(prompts: list[list[int]], name: str, server: Server) -> Figure:
    times = []
    for prompt in prompts:
        vllm.crowd_out(name, server)
        reply = vllm.ask(server, prompt)
        times.append(
            Figure(reply.first_token_ms, f"had {len(prompt) - reply.cached} left to compute")
        )
    return median(times)


def _warm_cell(what: str, servers: Servers, hit: Callable[..., float], rounds: int) -> Cell:
    def turn(name: str) -> dict[str, float]:
        vllm.settle()
        return {"ms": hit(name, servers[name])}

    with vllm.transfers(servers[KVKEEP]) as notes:
        ms = medians({name: partial(turn, name) for name in servers}, rounds, warm_ups=0)["ms"]
    notes += [f"{name} {ms[name].profile}" for name in servers if ms[name].profile]
    ours, theirs = (ms[name] - ms[ALONE] for name in (KVKEEP, LMCACHE))
    return _cell(what, ms, notes, met=ours <= min(theirs / 2, theirs))


def _chat(servers: Servers) -> Cell:
    histories, samples = defaultdict(list), defaultdict(list)
    with vllm.transfers(servers[KVKEEP]) as notes:
        for turn, (name, server) in itertools.product(range(_TURNS), servers.items()):
            vllm.settle()
            vllm.crowd_out(name, server)
            for user in range(_USERS):
                size = random.Random(f"{user}/{turn}").randint(*_QUESTION if turn else _OPENING)
                history = histories[name, user]
                history += vllm.prompt((user, turn), size)
                reply = vllm.ask(server, history, _ANSWER)
                history += reply.tokens
                if turn:  # no cache can help with an opening
                    samples[name].append(reply.first_token_ms)
    ms = {name: statistics.mean(times) for name, times in samples.items()}
    met = ms[KVKEEP] <= max(ms[LMCACHE] / 2, ms[ALONE] * 1.1)
    goal = "Half of LMCache, or within 10% of the floor"
    chart = "vLLM's first token, in chats"
    return _cell("Later turns of chats, mean", ms, notes, met=met, goal=goal, chart=chart)


def _nothing_hits(servers: Servers) -> Cell:
    seeds, answer = itertools.count(), 8

    def turn(server: Server) -> dict[str, float]:
        prompts = [vllm.prompt(next(seeds), length) for length in _UNSEEN]
        vllm.settle()
        tokens = sum(_UNSEEN) + len(prompts) * answer
        return {"speed": tokens * 1e3 / vllm.finish(server, prompts, answer)}

    with vllm.transfers(servers[KVKEEP]) as notes:
        turns = {name: partial(turn, server) for name, server in servers.items()}
        speed = medians(turns, _UNSEEN_ROUNDS, warm_ups=1)["speed"]
    others = {LMCACHE: speed[LMCACHE]}, {ALONE: speed[ALONE]}
    verdict = "Within 2% of vLLM alone", speed[KVKEEP] >= 0.98 * speed[ALONE], "; ".join(notes)
    return Cell("Throughput when nothing hits", "tokens/s", speed[KVKEEP], *others, *verdict)


def _cell(what: str, ms: Mapping[str, float], notes: list[str], **verdict: object) -> Cell:
    others, profile = ({LMCACHE: ms[LMCACHE]}, {"floor": ms[ALONE]}), "; ".join(notes)
    return Cell(what, "ms", ms[KVKEEP], *others, profile=profile, less_is_better=True, **verdict)
