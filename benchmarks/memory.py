"""The memory tier.

The headline is one request of 4,096 tokens of Llama-3-8B's KV (512 MiB) in shuffled blocks of 16,
through `Store.bind`. Each other row changes one thing. kvkeep's tier is full, so that saves evict.
Except in the headline, full tiers have `policy="lru"`, which never declines a prompt. The limit is
the better of two kinds of `memcpy`, on as many threads as kvkeep copies with.

The peer is LMCache 0.5.6: its server, driven by the adapters of its vLLM connector, with an empty
pool. It stores nothing under 256 tokens, and is given the hybrid as full attention: each contender
is credited with the bytes that it moves. On a CPU it copies with torch, not with its CUDA kernels.
"Lent a copier" is its in-process engine with a one-pass copy that the benchmark supplies. That
shows how much of the gap is the copy, but no user can run it. In the headline, a peer has the
better of two contests.

A store that has just opened touches its memory for the first time, which the peers did before they
were timed. Beside writes, 100 prompts of 256 tokens of SmolLM2's KV are loaded one by one, each
just after a save of that size has been submitted.

Two costs lie behind the misses. Each call spends a few ms in Python and SQLite on keys, the index
and the policy (the stages `caller`, `save` and `load`), which is longer than a short prompt takes
to copy. And the kernel must zero new memory before its first use.
"""

from benchmarks import peers
from benchmarks.cases import FULL, HEADLINE, JUST_OPENED, ROOM
from benchmarks.limits import Memcpy
from benchmarks.report import Cell
from benchmarks.wide import POOL_BYTES, Wide


def run() -> list[Cell]:
    with peers.kvkeep() as own, peers.lmcache("memory", POOL_BYTES) as lmcache:
        columns, states = {"save": "Save", "load": "Load"}, (FULL, ROOM, JUST_OPENED)
        limits = Memcpy(HEADLINE.bytes).rounds
        return Wide("memory", columns, states, own, [lmcache.rounds], limits).cells()
