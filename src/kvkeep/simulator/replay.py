"""Hit rates of a cache of some size: under a policy of ours, or knowing the future."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kvkeep.policy.forecast import Event, Forecast
from kvkeep.policy.history import MOST_MARKS, observe
from kvkeep.policy.leases import hurry, sure_bytes
from kvkeep.policy.outlook import Outlook
from kvkeep.policy.visit import Mark, Visit

_Rank = tuple[int, int, int, int]
"""The order of eviction, as in a tier's index: the lease's end, the last use, depth. Then a key."""


@dataclass(frozen=True)
class Trace:
    requests: Sequence[Sequence[int]]
    """The keys of each prompt's whole blocks."""
    block_tokens: int
    prompt_tokens: int
    seconds: float = 0
    """From the first request to the last, where the log tells."""

    @cached_property
    def distinct_tokens(self) -> int:
        return len(set(itertools.chain.from_iterable(self.requests))) * self.block_tokens


def hit_rates(
    trace: Trace,
    policy: str,
    capacities: Sequence[int],
    advance: Callable[[], object] = lambda: None,
) -> list[float]:
    """Leading stored tokens over all prompt tokens, for caches of so many tokens."""
    caches = [_Cache(capacity // trace.block_tokens) for capacity in capacities]
    requests = [keys for keys in trace.requests if keys]
    if policy == "optimum":
        for keys, ranks in zip(requests, _foresight(requests), strict=True):
            for cache in caches:
                cache.serve_knowing(keys, ranks)
            advance()
    else:
        history, outlook = Notes(), Outlook()
        for stamp, keys in enumerate(requests):
            if policy != "lru":
                outlook = observe(history, Visit(trace.block_tokens, block_bytes=1), keys)
            for cache in caches:
                cache.serve(keys, stamp, outlook, trace.block_tokens)
            advance()
    return [cache.hits * trace.block_tokens / max(trace.prompt_tokens, 1) for cache in caches]


def _foresight(requests: Sequence[Sequence[int]]) -> list[list[_Rank]]:
    """Belady's order: what is needed last goes first."""
    following: dict[int, int] = {}
    ranks = []
    for now, keys in reversed(list(enumerate(requests))):
        ranks.append([(-following.get(k, len(requests)), 0, -d, k) for d, k in enumerate(keys)])
        following.update(dict.fromkeys(keys, now))
    return ranks[::-1]


class Notes:
    """A `History` in memory."""

    def __init__(self) -> None:
        self.tick, self.forecast = 0, Forecast()
        self._marks: dict[int, tuple[int, Mark]] = {}
        self._given = 0
        self._events: list[Event] = []

    def take_marks(self, keys: Sequence[int]) -> list[tuple[int, Mark]]:
        return [
            (index, found[1])
            for index, key in enumerate(keys)
            if (found := self._marks.pop(key, None)) and found[0] > self._given - MOST_MARKS
        ]

    def put_marks(self, marks: Mapping[int, Mark]) -> None:
        self._given += len(marks)
        self._marks.update((key, (self._given, mark)) for key, mark in marks.items())

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def put_events(self, events: Sequence[Event]) -> None:
        self._events += events


class _Cache:
    def __init__(self, blocks: int) -> None:
        self.hits, self._blocks = 0, blocks
        self._ahead = self._latest = 0  # the clock's lead, and the end of the last lease
        self._held: dict[int, _Rank] = {}
        self._queue: list[_Rank] = []  # also holds ranks that have since been replaced

    def serve(self, keys: Sequence[int], stamp: int, outlook: Outlook, block_tokens: int) -> None:
        """Like a tier, it never evicts the chain's head to make room for its tail."""
        hit = self._count(keys)
        if not (leases := outlook.leases(self._blocks)):
            leases, self._ahead = [(0, 0)], max(self._ahead, self._latest - outlook.tick)
        held, clock, ranks = self._held, outlook.tick + self._ahead, []
        self._latest = max(self._latest, clock + leases[0][1])
        stops = [stop // block_tokens for stop, _ in leases[:-1]]
        spans = itertools.pairwise([0, *stops, len(keys)])
        for (start, stop), (_, lease) in zip(spans, leases, strict=True):
            for depth in range(start, min(stop, self._blocks)):
                old = held.get(key := keys[depth])
                until = old[0] if old and old[0] > clock + lease else clock + lease
                ranks.append((until, stamp, -depth, key))
        held.update(zip(keys, ranks, strict=False))
        sure = hit + math.ceil(sure_bytes(self._blocks))
        self._enqueue(ranks[sure:])
        self._ahead += hurry(clock, self._evict(stamp))
        self._enqueue(ranks[:sure])
        self._compact()

    def serve_knowing(self, keys: Sequence[int], ranks: list[_Rank]) -> None:
        self._count(keys)
        self._held.update(zip(keys, ranks, strict=True))
        self._enqueue(ranks)
        self._evict(0)
        self._compact()

    def _count(self, keys: Sequence[int]) -> int:
        hit = len(list(itertools.takewhile(self._held.__contains__, keys)))
        self.hits += hit
        return hit

    def _enqueue(self, ranks: list[_Rank]) -> None:
        for rank in ranks:
            heapq.heappush(self._queue, rank)

    def _compact(self) -> None:
        if len(self._queue) > 4 * len(self._held):
            self._queue = sorted(self._held.values())

    def _evict(self, stamp: int) -> int:
        """Returns when the lease of the last victim from another use would have ended."""
        held, until = self._held, 0
        while len(held) > self._blocks:
            rank = heapq.heappop(self._queue)
            if held.get(rank[-1]) is rank:
                del held[rank[-1]]
                until = until if rank[1] == stamp else rank[0]
        return until
