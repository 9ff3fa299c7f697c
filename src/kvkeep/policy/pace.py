"""Load or recompute: how long a load may take, and when a tier is no longer asked."""

from typing import NamedTuple

# Seconds beyond the time to recompute: after which a load is late, and after which it is cut off.
_TOLERANCE, _GRACE = 0.05, 0.25
_STRIKES = 3
_SHORTEST_REST, _LONGEST_REST = 5.0, 320.0  # seconds


def deadline(recompute: float) -> float:
    return recompute + _GRACE


def is_late(seconds: float, recompute: float) -> bool:
    return seconds > recompute + _TOLERANCE


class Bypass(NamedTuple):
    """A tier's record with one model. The first load after a rest is a probe."""

    strikes: int = 0
    """Late loads in a row."""
    until: float = 0.0

    def holds(self, now: float) -> bool:
        return now < self.until <= now + _LONGEST_REST  # even if the clock was set back

    def after(self, late: bool, now: float) -> "Bypass":
        if self.holds(now):  # the load began before the bypass did
            return self
        if not late:
            return Bypass()
        if (strikes := self.strikes + 1) < _STRIKES:
            return Bypass(strikes)
        rest = _SHORTEST_REST * 2 ** min(strikes - _STRIKES, 16)
        return Bypass(strikes, now + min(rest, _LONGEST_REST))
