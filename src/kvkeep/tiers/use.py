"""One save or load of a chain, as eviction sees it."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from kvkeep.arrays import Keys
from kvkeep.policy.outlook import Outlook


def new_stamp() -> int:
    return time.time_ns()


class Use(NamedTuple):
    chain: Keys
    stamp: int
    """The time, in nanoseconds. No two uses have the same, except the parts of one chain."""
    outlook: Outlook = Outlook()
    revises: int = 0
    """The stamp of the same request's step before, whose leases no longer count."""
    hold_until: int = 0
    """Until then, or `Index.let_go`, its entries are still on their way to a slower tier."""
    insists: bool = False
    """Whether it may evict entries that others hold, as it has nowhere else to go."""
    block_tokens: Mapping[bytes, int] | None = None
    """By namespace. Given that, entries may be cut to fit the holes that there are."""
