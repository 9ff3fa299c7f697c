"""What the policy tells stretches apart by."""

import itertools
from typing import NamedTuple

SHARED, CONTINUED, ADDED, NEW = range(4)
"""A stretch's role: other requests branch off it, this one carries it on, it is what this one adds
to that, or it is a tail that carries nothing on."""

_USES = (0, 1, 2, 3, 3, 4, 4, 4, 4, 5)  # graded ever more coarsely
_GRADES = 7  # in powers of four, or twice as many in powers of two
_SMALLEST_SIZE, _SHORTEST_GAP = 16, 2  # tokens, requests


class Traits(NamedTuple):
    role: int
    uses: int
    """The requests that passed before; for a tail, over the stretch that it carries on."""
    gap: int
    """The time since the last of them; for a tail, on the stretch before it."""
    size: int
    """The request's unseen tail."""


_USED, _GRADED = range(1, _USES[-1] + 1), range(_GRADES)
KINDS = [
    Traits(*traits)
    for grades in (
        ([SHARED], _USED, _GRADED, [0]),
        ([CONTINUED, ADDED], _USED, _GRADED, _GRADED),
        ([NEW], [0], _GRADED, range(2 * _GRADES)),  # most bytes are these, and little else is known
    )
    for traits in itertools.product(*grades)
]
"""A kind is a position in this list."""
_NUMBERS: dict[tuple[int, ...], int] = {traits: number for number, traits in enumerate(KINDS)}


def kind_of(role: int, uses: int, gap: int, unseen_tokens: int) -> int:
    size = unseen_tokens // _SMALLEST_SIZE
    size = min(size.bit_length(), 2 * _GRADES - 1) if role == NEW else _grade(size)
    return _NUMBERS[role, _USES[min(uses, len(_USES) - 1)], _grade(gap // _SHORTEST_GAP), size]


def role_of(kind: int) -> int:
    return KINDS[kind].role


def _grade(number: int) -> int:
    return min((number.bit_length() + 1) // 2, _GRADES - 1)
