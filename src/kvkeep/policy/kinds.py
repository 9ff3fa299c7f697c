"""What the policy tells stretches apart by."""

import itertools
from typing import NamedTuple

SHARED, CONTINUED, NEW = range(3)
"""A stretch's role: other requests branch off it, this one carries it on, or nobody has seen it."""

_USES = (0, 1, 2, 3, 3, 4, 4, 4, 4, 5)  # graded ever more coarsely
_GRADES = 7  # in powers of four
_SMALLEST_SIZE, _SHORTEST_GAP = 16, 2  # tokens, requests


class Traits(NamedTuple):
    role: int
    uses: int
    """The requests that passed before. For a new stretch, the turns that led to it."""
    gap: int
    """The time since the last of them."""
    size: int
    """The request's unseen tail."""

    @property
    def is_possible(self) -> bool:
        if not self.uses:
            return self.role == NEW and not self.gap
        return self.role != SHARED or not self.size


_ALL = itertools.product(range(3), range(_USES[-1] + 1), range(_GRADES), range(_GRADES))
KINDS = [traits for traits in itertools.starmap(Traits, _ALL) if traits.is_possible]
"""A kind is a position in this list."""
_NUMBERS = {traits: number for number, traits in enumerate(KINDS)}


def kind_of(role: int, uses: int, gap: int, unseen_tokens: int) -> int:
    graded_uses = _USES[min(uses, len(_USES) - 1)]
    size = _grade(unseen_tokens // _SMALLEST_SIZE)
    return _NUMBERS[Traits(role, graded_uses, _grade(gap // _SHORTEST_GAP), size)]


def role_of(kind: int) -> int:
    return KINDS[kind].role


def _grade(number: int) -> int:
    return min((number.bit_length() + 1) // 2, _GRADES - 1)
