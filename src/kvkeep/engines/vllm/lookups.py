"""Finds out what every rank has stored, without making vLLM wait for a slow tier."""

import itertools
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait

import numpy as np

from kvkeep.arrays import Mask
from kvkeep.cache.cache import Cache
from kvkeep.engines.vllm.messages import Report, Shard, Step
from kvkeep.identity.chain import Chain
from kvkeep.identity.digest import digest
from kvkeep.layout.groups import longest_hit
from kvkeep.store import Store
from kvkeep.workers import Workers

_PATIENCE = 0.01  # seconds; then the step goes on without the answer
_DEADLINE = 1.0  # seconds, on top of a remote's timeout; then the answer is a miss
_REMOTE_LOOKUPS = 32  # at once


def place_of(store: Store) -> tuple[str, str]:
    """Equal for processes that see the same memory tier and the same files."""
    return socket.gethostname(), str(store.settings.dir)


def lookup_threads(store: Store) -> Workers:
    return Workers("lookup", _REMOTE_LOOKUPS if store.settings.remote else 1)


def fitted(chain: Chain, cache: Cache) -> Chain:
    """A pipeline stage may lack the group with the smallest blocks."""
    if (every := cache.block_tokens // chain.block_tokens) == 1:
        return chain
    return Chain(chain.hashes[every - 1 :: every], cache.block_tokens, chain.tenant)


class Probe:
    """One question to the caches that this process can see."""

    def __init__(self, threads: Workers, caches: Sequence[Cache], chain: Chain) -> None:
        self._caches, self._chain = caches, chain
        slow = max((cache.longest_wait for cache in caches), default=0)
        self._deadline = time.monotonic() + _DEADLINE + slow
        busy = threads.waiting
        self._masks = [threads.submit(cache.stored, fitted(chain, cache)) for cache in caches]
        wait(self._masks, 0 if busy or slow else _PATIENCE)

    def poll(self) -> list[Mask] | None:
        """A mask for each group of each cache, or None if it is too early."""
        if all(masks.done() and not masks.cancelled() for masks in self._masks):
            return [mask for masks in self._masks for mask in masks.result()]
        if time.monotonic() < self._deadline:
            return None
        for masks in self._masks:
            masks.cancel()
        groups = [group for cache in self._caches for group in cache.layout]
        return [np.zeros(self._chain.tokens // group.block_tokens, bool) for group in groups]


class Lookup:
    """One question to all ranks."""

    def __init__(self, probe: Probe, local: list[Cache], remote: Mapping[int, Shard]) -> None:
        self._probe, self._remote_ranks = probe, list(remote)
        layouts = [cache.layout for cache in local] + [tuple(s.layout) for s in remote.values()]
        self._groups = [group for layout in layouts for group in layout]
        self.answers: dict[int, list[Mask]] = {}
        self._hits: dict[int, int] = {}

    def hit(self, start: int = 0) -> int | None:
        """The tokens that every shard can serve, or None if an answer is still to come."""
        if start not in self._hits:  # a request that waits for room asks at every step
            masks = self._probe.poll()
            if masks is None or len(self.answers) < len(self._remote_ranks):
                return None
            remote = [mask for rank in self._remote_ranks for mask in self.answers[rank]]
            self._hits[start] = longest_hit(self._groups, masks + remote, start)
        return self._hits[start]


class Ranks:
    """The scheduler's view of the workers.

    They introduce themselves in a step, not in vLLM's handshake: that happens only once, and in
    vLLM 0.32 all connectors under `MultiConnector` get the first one's.
    """

    def __init__(self, store: Store, count: int) -> None:
        self._store, self._count = store, count
        self._thread = lookup_threads(store)
        self._shards: dict[int, Shard] = {}
        self._caches: list[Cache] = []
        self._remote: dict[int, Shard] = {}
        self._followers: frozenset[int] = frozenset()
        self._asked = self._wanted = self._awaited = self._was_exposed = False
        self._numbers = itertools.count()
        self._unsent: dict[int, Chain] = {}
        self._open: dict[int, Lookup] = {}
        self.revision: str | None = None
        """None while all ranks have the weights that they started with."""

    def visible(self) -> list[Cache]:
        """The caches of the ranks that share this process's store."""
        return self._caches

    def known(self) -> bool:
        """If they are not, the next step asks the ranks to introduce themselves."""
        self._wanted = not self._asked
        return self._asked and not self._awaited

    def forget(self, *, was_exposed: bool) -> None:
        self._asked = self._wanted = False
        self._was_exposed |= was_exposed

    def ask(self, chain: Chain) -> Lookup:
        lookup = Lookup(Probe(self._thread, self._caches, chain), self._caches, self._remote)
        if self._remote:
            number = next(self._numbers)
            self._unsent[number], self._open[number] = chain, lookup
        return lookup

    def fill(self, step: Step) -> None:
        if self._wanted and not self._awaited:
            step.introduce, step.was_exposed = True, self._was_exposed
            self._asked, self._awaited, self._shards = True, True, {}
            self._wanted = self._was_exposed = False
        step.lookups, self._unsent = self._unsent, {}
        step.remote_ranks, step.following_ranks = frozenset(self._remote), self._followers

    def receive(self, report: Report) -> None:
        for number, rank, masks in report.stored:
            self._open[number].answers[rank] = masks
            if len(self._open[number].answers) == len(self._remote):
                del self._open[number]
        self._shards |= report.shards
        if report.shards and len(self._shards) == self._count:
            self._awaited = False
            self._meet(dict(sorted(self._shards.items())))

    def close(self) -> None:
        self._thread.stop(timeout=0)

    def _meet(self, shards: dict[int, Shard]) -> None:
        # One rank's KV depends on every rank's weights.
        weights = [shard.weights for shard in shards.values()]
        as_started = {*weights, *(shard.model.weights for shard in shards.values())}
        self.revision = None if len(as_started) == 1 else digest(weights).hex()
        if self._caches or self._remote:
            return
        leaders: dict[object, int] = {}
        for rank, shard in shards.items():
            model = shard.model
            leaders.setdefault((shard.place, model.pp_rank, model.cp_rank, model.weights), rank)
            if not shard.layout:
                continue
            if shard.place == place_of(self._store):
                self._caches.append(self._store.open(model, shard.layout))
            else:
                self._remote[rank] = shard
        self._followers = frozenset(shards) - set(leaders.values())
