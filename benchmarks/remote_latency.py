"""A distant remote.

What 20 ms of added delay costs a prompt of 32,768 tokens in 64 entries, in round trips: the added
time over the delay.
"""

import random
import statistics

import torch

from benchmarks import servers
from benchmarks.profiles import seconds
from benchmarks.remotes import machine
from benchmarks.report import Cell, sized
from benchmarks.workload import BLOCK_TOKENS, Workload
from kvkeep import Model

_DELAY, _ROUNDS = 0.02, sized(5, 1)
_TOKENS, _SAVED_AT_ONCE = sized(32768, 1024), 512  # small entries, so bandwidth plays no part
_MODEL = Model("small-blocks", "none")
_GOALS = {"Valkey": {"lookup": 3, "miss": 3}, "S3": {}}
_A_FEW = 8


def run() -> list[Cell]:
    rows = []
    for name, start in {"Valkey": servers.valkey, "S3": servers.seaweedfs}.items():
        with start() as server:
            near, far = (_times(server, delay) for delay in (0, _DELAY))
        for what in near:
            trips, most = (far[what] - near[what]) / _DELAY, _GOALS[name].get(what, _A_FEW)
            profile = f"{near[what] * 1e3:.1f} ms without the delay, {far[what] * 1e3:.1f} with it"
            rows.append(Cell.at_most(most, "round trips", f"{name} {what}", trips, profile=profile))
    return rows


def _times(server: servers.Server, delay: float) -> dict[str, float]:
    blocks, samples = range(_TOKENS // BLOCK_TOKENS), []
    layers, work = [torch.zeros(len(blocks), 1024, dtype=torch.uint8)], Workload(256)
    with (
        servers.delayed(server.ports[0], delay) as port,
        machine(server.url, work) as writer,
        machine(server.url.replace(str(server.ports[0]), str(port)), work) as reader,
    ):
        saving, loading = writer.bind(layers, _MODEL), reader.bind(layers, _MODEL)

        def turn(tokens: list[int]) -> dict[str, float]:
            miss = seconds(lambda: loading.lookup(tokens))
            for length in range(_SAVED_AT_ONCE, _TOKENS + 1, _SAVED_AT_ONCE):
                saving.save(tokens[:length], blocks).result()
            writer.flush()
            found = []
            lookup = seconds(lambda: found.append(loading.lookup(tokens)))
            load = seconds(lambda: found.append(loading.load(tokens, blocks).result()))
            if found != [_TOKENS] * 2:
                raise AssertionError(f"of {_TOKENS} tokens, {found} were found and loaded")
            return {"miss": miss, "lookup": lookup, "load": load}

        for _ in range(1 + _ROUNDS):  # the first opens the connections
            samples.append(turn(random.choices(range(128_000), k=_TOKENS)))
    return {what: statistics.median(s[what] for s in samples[1:]) for what in samples[0]}
