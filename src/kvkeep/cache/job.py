"""What a save or a load is asked to move."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kvkeep.arrays import Ints, Keys, Mask, as_keys
from kvkeep.identity.chain import Chain
from kvkeep.layout.groups import Group
from kvkeep.tiers.remote.names import Shelf
from kvkeep.tiers.remote.search import Search
from kvkeep.tiers.use import new_stamp
from kvkeep.transfer.mover import Mover, Piece

T = TypeVar("T")

NO_BLOCK = -1


class Blocks(NamedTuple):
    """Where one group's KV lies: `table[i]` holds its block `i`, or is `NO_BLOCK`.

    A table may stop short of the prompt's end.
    """

    mover: Mover
    table: Sequence[int] | Ints


class Place(NamedTuple):
    """Where a chain begins, for engines that move one prompt in several parts."""

    tokens: int
    parent: Keys
    """The hash of the block before, if there is one."""
    stamp: int
    """All parts share it, so that eviction sees one request and takes its tail first."""

    @classmethod
    def head(cls) -> "Place":
        return cls(0, as_keys(b""), new_stamp())

    def after(self, part: Chain) -> "Place":
        parent = part.hashes[-1:] if len(part) else self.parent
        return Place(self.tokens + part.tokens, parent, self.stamp)


@dataclass(eq=False)
class Lane:
    """One group's share of a job."""

    group: Group
    shelf: Shelf
    keys: Keys
    table: Ints
    mover: Mover | None = None
    fence: object = None

    @classmethod
    def of(cls, group: Group, shelf: Shelf, keys: Keys, blocks: Blocks | None) -> "Lane":
        """Runs on the engine's thread, and checks all that a copy will take on trust."""
        table = np.full(len(keys), NO_BLOCK)
        if blocks is None:
            return cls(group, shelf, keys, table)
        pages = blocks.mover.pages
        if pages.signature != group.signature:
            raise ValueError("these tensors have another layout than the cache was opened with")
        pages.check_unmoved()
        given = block_table(blocks.table)[: len(keys)]
        if (outside := given[(given < NO_BLOCK) | (given >= pages.blocks)]).size:
            raise ValueError(
                f"block {outside[0]} does not exist: the layers have blocks 0 to {pages.blocks - 1}"
            )
        table[: len(given)] = given
        return cls(group, shelf, keys, table, blocks.mover, blocks.mover.fence())

    @property
    def namespace(self) -> bytes:
        return self.shelf.namespace

    def search(self, sought: Mask) -> Search:
        reach = self.group.kind.reach
        blocks = None if reach is None else -(-reach // self.group.block_tokens)
        return Search(self.shelf, self.keys, self.group.block_bytes, sought, blocks)

    @property
    def addressed(self) -> Mask:
        addressed: Mask = self.table != NO_BLOCK
        return addressed

    def gather(self, pieces: Sequence[Piece]) -> None:
        assert self.mover
        self.mover.gather(pieces, self.fence)

    def scatter(self, pieces: Sequence[Piece]) -> None:
        if self.mover:  # a prefetch has none
            self.mover.scatter(pieces, self.fence)

    def batch_bytes(self, total: int, threads: int) -> int:
        """Large enough for the mover, and small enough to keep the threads busy."""
        least, most = self.mover.batch_bytes if self.mover else (total, total)
        return min(max(total // threads, least), most)


def block_table(blocks: Any) -> Ints:
    table = np.asarray(blocks.cpu() if hasattr(blocks, "cpu") else blocks)
    if table.ndim != 1 or (table.size and table.dtype.kind not in "iu"):
        raise ValueError(
            f"blocks must be one sequence of integers, not {table.dtype} of shape {table.shape}"
        )
    return table.astype(np.int64)


def batched(
    items: Iterable[T], sizes: Iterable[int], limit: int, taken: int = 0
) -> Iterator[list[T]]:
    """Consecutive items, in lists of about `limit` bytes, the first less `taken` bytes."""
    starts = itertools.accumulate(sizes, initial=taken)
    numbered = zip(items, (start // max(limit, 1) for start in starts), strict=False)
    for _, batch in itertools.groupby(numbered, operator.itemgetter(1)):
        yield [item for item, _ in batch]
