"""SGLang's hit policies, in terms of the one hit rule."""

from collections.abc import Callable, Sequence

import numpy as np
from sglang.srt.mem_cache.hicache_storage import (
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)

from kvkeep.arrays import Mask, leading
from kvkeep.layout.groups import Group, Kind


def hit_of(
    keys: Sequence[str],
    transfers: Sequence[PoolTransfer],
    stored: Callable[[PoolName, Sequence[str]], Mask],
) -> PoolTransferResult:
    """The lengths, in pages, that every pool can serve, and the longest of each pool alone."""
    found = keys[: leading(stored(PoolName.KV, keys))]
    longest = {PoolName.KV: len(found)}
    served_by_all = np.ones(len(found) + 1, bool)
    for transfer in transfers:
        if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:  # reported, but never a limit
            groups = leading(stored(transfer.name, transfer.keys or ())) // transfer.group_pages
            longest[transfer.name] = groups * transfer.block_pages
        else:
            served = _in_pages(transfer).serves(stored(transfer.name, found))
            longest[transfer.name] = int(np.flatnonzero(served)[-1])
            served_by_all &= served
    lengths = np.flatnonzero(served_by_all).tolist()
    # SGLang takes a pool's count for a verdict on it, so one with nothing to show is left out.
    verdicts = {name: pages for name, pages in longest.items() if pages}
    return PoolTransferResult(lengths[-1], verdicts, lengths[1:])


def _in_pages(transfer: PoolTransfer) -> Group:
    """The pool as a group in which a page counts as one token."""
    kinds = {
        PoolHitPolicy.ALL_PAGES: Kind.full(),
        # A lookup has one placeholder key for each page needed. A window counts the next token.
        PoolHitPolicy.TRAILING_PAGES: Kind.window(len(transfer.keys or ()) + 1),
    }
    return Group(kinds[transfer.hit_policy], block_tokens=1, block_bytes=0, signature="")
