"""Tells the policy of requests, as far as loads and saves show where one begins and ends.

Unless the engine names its requests, a lookup or a load begins one, and a save carries on the one
whose last block it passes. So chunked prefill and generated tokens count once.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kvkeep.arrays import Keys, first_half
from kvkeep.cache.job import Place
from kvkeep.cache.namespaces import Namespaces
from kvkeep.faults import Faults
from kvkeep.layout.groups import Kind
from kvkeep.policy.history import observe
from kvkeep.policy.outlook import Outlook
from kvkeep.policy.visit import Visit
from kvkeep.tiers.records.history import HistoryFile
from kvkeep.tiers.use import Use, new_stamp

_MOST_OPEN, _MOST_IN_PARTS = 1024, 32  # requests
_MOST_KEYS = 1 << 20
_LONGEST_PAUSE = 60.0  # seconds between two steps of a request

T = TypeVar("T")


class Step(NamedTuple):
    """What one load or save covers."""

    own: Namespaces
    keys: Sequence[Keys]
    """For each group."""
    tp_rank: int
    at: Place | None = None
    request: str | None = None

    @property
    def chain(self) -> Keys:
        return np.concatenate(self.keys)

    @property
    def lead(self) -> int:
        """The group that the policy follows: the one with the smallest blocks."""
        sizes = [group.block_tokens for group in self.own.layout]
        return sizes.index(min(sizes))

    @property
    def name(self) -> Hashable:
        return self.own.ids, self.request

    def head(self, tokens: int) -> "Step":
        groups = zip(self.own.layout, self.keys, strict=True)
        return self._replace(keys=[keys[: tokens // group.block_tokens] for group, keys in groups])

    def stamp(self) -> int:
        return self.at.stamp if self.at else new_stamp()

    def followed(self) -> list[int]:
        """Empty where another rank has the same keys, or its request would seem to come back."""
        if self.tp_rank and self.own.layout[self.lead].replicated:
            return []
        keys: list[int] = self.keys[self.lead][:, 0].tolist()
        return keys


@dataclass(eq=False)
class _Request:
    visit: Visit
    stamp: int = 0


class _InParts(NamedTuple):
    request: _Request
    outlook: Outlook
    parts: list[Keys]


class _Open(Generic[T]):
    """The latest requests, which may yet take another step. The longer they are, the fewer."""

    def __init__(self, most: int) -> None:
        self.requests: dict[Hashable, T] = {}
        self._terms: dict[Hashable, tuple[int, float]] = {}  # its weight, and when it is over
        self._least_weight, self._total = _MOST_KEYS // most, 0

    def put(self, name: Hashable, request: T, visit: Visit) -> None:
        self.drop(name)
        weight = max(len(visit.keys), self._least_weight)
        self.prune(room=weight)
        self.requests[name] = request
        self._terms[name] = weight, time.monotonic() + _LONGEST_PAUSE
        self._total += weight

    def drop(self, name: Hashable) -> None:
        if self.requests.pop(name, None):
            self._total -= self._terms.pop(name)[0]

    def prune(self, room: int = 0) -> None:
        while self._terms:
            oldest, (_, over_at) = next(iter(self._terms.items()))
            if self._total + room <= _MOST_KEYS and time.monotonic() < over_at:
                break
            self.drop(oldest)


class Requests:
    """Only the saver's thread may call its methods."""

    def __init__(self, history: HistoryFile | None, lru: bool, faults: Faults) -> None:
        self._history, self._lru, self._faults = history, lru, faults
        self._by_end, self._by_name = _Open[_Request](_MOST_OPEN), _Open[_Request](_MOST_OPEN)
        self._by_place = _Open[_InParts](_MOST_IN_PARTS)

    @property
    def any_open(self) -> bool:
        return bool(self._by_end.requests)

    def begin(self, step: Step) -> None:
        """Ends the requests that this chain passes."""
        for end in self._by_end.requests.keys() & step.followed():
            self._by_end.drop(end)

    def use(self, step: Step) -> tuple[Use, Keys | None]:
        """Returns the step's use, and any earlier parts that must now be touched with it."""
        keys, at, stamp, earlier = step.followed(), step.at, step.stamp(), None
        parts: list[Keys] = []
        if not (at and at.tokens):
            request = self._carried_on(step, keys)
            outlook = self._observe(request.visit, keys[len(request.visit.keys) :])
        elif known := self._by_place.requests.get(at.stamp):
            request, outlook, parts = known
            # Touching every part each time would cost the square of the prompt's length.
            if (latest := self._observe(request.visit, keys)).kinds != outlook.kinds:
                outlook, earlier = latest, np.concatenate(parts)
        else:
            return Use(step.chain, stamp), None
        use, visit = Use(step.chain, stamp, outlook, revises=request.stamp), request.visit
        request.stamp = stamp
        if at:
            self._by_place.put(at.stamp, _InParts(request, outlook, [*parts, use.chain]), visit)
        if step.request:
            self._by_name.put(step.name, request, visit)
        elif visit.keys:
            self._by_end.put(visit.keys[-1], request, visit)
        return use, earlier

    def close(self) -> None:
        if self._history:
            self._history.close()

    def _carried_on(self, step: Step, keys: list[int]) -> _Request:
        self._by_end.prune()
        if step.request:
            passed = [self._by_name.requests.get(step.name)]
        else:
            passed = [self._by_end.requests[end] for end in self._by_end.requests.keys() & keys]
        if request := max(filter(None, passed), key=lambda r: len(r.visit.keys), default=None):
            return request
        layout, namespace = step.own.layout, first_half(step.own.ids[step.lead])
        tokens = layout[step.lead].block_tokens
        # States are stored only now and then.
        dense = [group for group in layout if group.kind != Kind.state()] or layout
        size = sum(group.block_bytes * tokens // group.block_tokens for group in dense)
        return _Request(Visit(tokens, size, namespace))

    def _observe(self, visit: Visit, keys: list[int]) -> Outlook:
        if visit.keys:
            self._by_end.drop(visit.keys[-1])
        if self._history and (keys or visit.keys):
            with (
                self._faults.tolerated("evicting without the policy's history"),
                self._history.opened() as history,
            ):
                return replace(observe(history, visit, keys), lru=self._lru)
        return Outlook()
