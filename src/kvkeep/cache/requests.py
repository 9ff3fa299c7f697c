"""Tells the policy of requests, as far as loads and saves show where one begins and ends.

Unless the engine names its requests, a lookup or a load begins one, and a save carries on the one
whose last block it passes. So chunked prefill and generated tokens count once.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kvkeep.arrays import Keys, as_keys
from kvkeep.cache.job import Place
from kvkeep.cache.namespaces import Namespaces
from kvkeep.faults import Faults
from kvkeep.policy.history import observe
from kvkeep.policy.outlook import Outlook
from kvkeep.policy.visit import Visit
from kvkeep.tiers.history import HistoryFile
from kvkeep.tiers.use import Use, new_stamp

_MOST_OPEN, _MOST_IN_PARTS = 1024, 32  # requests that may yet take another step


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
    outlook: Outlook = field(default_factory=Outlook)
    parts: list[Keys] = field(default_factory=list)


_Open = OrderedDict[Hashable, _Request]


class Requests:
    """Only the saver's thread may call its methods."""

    def __init__(self, history: HistoryFile | None, lru: bool, faults: Faults) -> None:
        self._history, self._lru, self._faults = history, lru, faults
        self._by_end: _Open = OrderedDict()
        self._by_place: _Open = OrderedDict()
        self._by_name: _Open = OrderedDict()

    @property
    def any_open(self) -> bool:
        return bool(self._by_end)

    def begin(self, step: Step) -> None:
        """Ends the requests that this chain passes."""
        for end in self._by_end.keys() & step.followed():
            del self._by_end[end]

    def use(self, step: Step) -> tuple[Use, Keys | None]:
        """Returns the step's use, and any earlier parts that must now be touched with it."""
        keys, at, stamp, earlier = step.followed(), step.at, step.stamp(), None
        if not (at and at.tokens):
            request = self._carried_on(step, keys)
            request.outlook = self._observe(request.visit, keys[len(request.visit.keys) :])
            request.parts = []
        elif known := self._by_place.get(at.stamp):
            request, outlook = known, self._observe(known.visit, keys)
            # Touching every part each time would cost the square of the prompt's length.
            if outlook.kinds != request.outlook.kinds:
                request.outlook, earlier = outlook, np.concatenate(request.parts)
        else:
            return Use(step.chain, stamp), None
        use = Use(step.chain, stamp, request.outlook, revises=request.stamp)
        request.stamp = stamp
        if at:
            request.parts.append(use.chain)
            _remember(self._by_place, at.stamp, request, _MOST_IN_PARTS)
        if step.request:
            _remember(self._by_name, step.name, request, _MOST_OPEN)
        elif request.visit.keys:
            _remember(self._by_end, request.visit.keys[-1], request, _MOST_OPEN)
        return use, earlier

    def close(self) -> None:
        if self._history:
            self._history.close()

    def _carried_on(self, step: Step, keys: list[int]) -> _Request:
        if step.request:
            passed = [self._by_name.get(step.name)]
        else:
            passed = [self._by_end.get(end) for end in self._by_end.keys() & keys]
        if request := max(filter(None, passed), key=lambda r: len(r.visit.keys), default=None):
            return request
        layout, namespace = step.own.layout, int(as_keys(step.own.ids[step.lead])[0, 0])
        tokens = layout[step.lead].block_tokens
        size = sum(group.block_bytes * tokens // group.block_tokens for group in layout)
        return _Request(Visit(tokens, size, namespace))

    def _observe(self, visit: Visit, keys: list[int]) -> Outlook:
        if visit.keys:
            self._by_end.pop(visit.keys[-1], None)
        if self._history and (keys or visit.keys):
            with (
                self._faults.tolerated("evicting without the policy's history"),
                self._history.opened() as history,
            ):
                return replace(observe(history, visit, keys), lru=self._lru)
        return Outlook()


def _remember(requests: _Open, key: Hashable, request: _Request, most: int) -> None:
    requests.pop(key, None)
    requests[key] = request
    if len(requests) > most:
        requests.popitem(last=False)
