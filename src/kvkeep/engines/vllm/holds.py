"""Keeps vLLM from reusing blocks until every rank has copied them."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from kvkeep.engines.hooks import wrap


class Holds:
    """References on the blocks themselves, so that it does not matter why a request lets go of
    them: it may finish, be aborted or pre-empted, or slide its window on.
    """

    def __init__(self, manager: Any, ranks: int, on_reset: Callable[[], None]) -> None:
        self._pool, self._ranks, self._on_reset = manager.block_pool, ranks, on_reset
        self._blocks: dict[int, list[Any]] = {}
        self._copied = Counter[int]()
        self.emptied = True
        """Set when vLLM's own prefix cache is emptied."""
        wrap(manager, ["reset_prefix_cache"], self._reset_prefix_cache)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def take(self, save: int, block_ids: Iterable[int]) -> None:
        self._blocks[save] = [self._pool.blocks[block_id] for block_id in block_ids]
        self._pool.touch(self._blocks[save])

    def copied(self, save: int) -> None:
        """Says that one more rank is done."""
        self._copied[save] += 1
        if self._copied[save] == self._ranks:
            del self._copied[save]
            self.release(save)

    def release(self, save: int) -> None:
        self._pool.free_blocks(reversed(self._blocks.pop(save)))  # tails are evicted first

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for blocks in self._blocks.values() for block in blocks)

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        """vLLM refuses while any block is held, and few callers check. It leaves the bytes be."""
        for blocks in self._blocks.values():
            self._pool.free_blocks(reversed(blocks))
        done = reset()
        for blocks in self._blocks.values():
            self._pool.touch(blocks)
        if done:
            self.emptied = True
            self._on_reset()
        return done
