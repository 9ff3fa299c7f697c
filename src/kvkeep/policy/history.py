"""Learns from one step of a request, and says what to make of it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from kvkeep.policy.forecast import AGES, ROUND, Event, Forecast
from kvkeep.policy.kinds import SHARED, role_of
from kvkeep.policy.outlook import Claim, Outlook
from kvkeep.policy.visit import Mark, Stretch, Visit

MOST_MARKS = 1 << 19
"""A history forgets a mark once it has been given this many more."""


class History(Protocol):
    """Where the policy keeps what it knows: a store's file, or the simulator's memory."""

    tick: int
    forecast: Forecast

    def take_marks(self, keys: Sequence[int]) -> list[tuple[int, Mark]]:
        """Removes these keys' marks, and returns each with its key's index, in order."""

    def put_marks(self, marks: Mapping[int, Mark]) -> None: ...

    def take_events(self) -> list[Event]: ...

    def put_events(self, events: Sequence[Event]) -> None: ...


def observe(history: History, visit: Visit, keys: Sequence[int]) -> Outlook:
    """Takes the visit on through `keys`. However many steps it has, it counts as one request."""
    before, known = visit.stretches, len(visit.keys)
    if not known:
        history.tick += 1
        visit.tick = history.tick
        if history.tick % ROUND == 0:
            history.forecast = history.forecast.after(history.take_events())
    met = [(known + index + 1, mark) for index, mark in history.take_marks(keys)]
    visit.keys.extend(keys)
    visit.met += met
    visit.stretches = visit.divide()

    # Other requests may have marked a shared stretch since the step before.
    settled = {s for s in visit.stretches if role_of(s.kind) == SHARED}.intersection(before)
    withdrawn = [stretch for stretch in before if stretch not in settled]
    fresh = [stretch for stretch in visit.stretches if stretch not in settled]
    events = [Event(mark.kind, max(history.tick - mark.tick, 1), mark.weight) for _, mark in met]
    events += [_left(visit, stretch, -1) for stretch in withdrawn]
    history.put_events([*events, *(_left(visit, stretch, 1) for stretch in fresh)])
    if withdrawn:
        history.take_marks(list(visit.marks(withdrawn, history.tick)))
    history.put_marks(visit.marks(fresh, history.tick))

    claims = [
        Claim(stop * visit.block_tokens, kind, visit.lot(start))
        for start, stop, kind, _ in visit.stretches
    ]
    clock = history.tick + history.forecast.era * int(AGES[-1])
    return Outlook(clock, claims, history.forecast)


def _left(visit: Visit, stretch: Stretch, sign: int) -> Event:
    size = (stretch.stop - stretch.start) * visit.block_bytes
    return Event(stretch.kind, 0, sign * visit.weight(stretch), sign * size)
