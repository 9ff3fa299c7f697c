"""One model's KV in a store: the interface that engine adapters build on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict

import numpy as np

from kvkeep.arrays import Keys, Mask
from kvkeep.cache.job import Blocks, Lane, Place
from kvkeep.cache.loading import Load
from kvkeep.cache.runtime import Runtime
from kvkeep.cache.saving import Save
from kvkeep.identity.chain import Chain
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Layout, chain_block_tokens, longest_hit


class Cache:
    """Needs no tensors until a save or a load, each of which brings its own.

    Their futures resolve, even when cancelled, only after the last access to the engine's memory.
    """

    def __init__(self, runtime: Callable[[], Runtime], model: Model, layout: Layout) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a kvkeep.Model, not {type(model).__name__}")
        if not layout:
            raise ValueError("a layout needs at least one group")
        self.model, self.layout = model, tuple(layout)
        self.block_tokens = chain_block_tokens(layout)
        """The block size to build chains with."""
        self._runtime = runtime
        described = [asdict(group) for group in layout]
        self._namespaces = [
            model.namespace([described, index], replicated=group.replicated)
            for index, group in enumerate(layout)
        ]

    def stored(self, chain: Chain) -> list[Mask]:
        """For each group, which of its blocks some tier holds."""
        runtime, masks = self._runtime(), []
        for keys in self._keys(chain):
            present = runtime.memory.contains(keys)
            present[~present] = runtime.disk.contains(keys[~present])
            masks.append(present)
        return masks

    def lookup(self, chain: Chain, start: int = 0) -> int:
        """The leading tokens that a load would now restore, counting the engine's own `start`."""
        return longest_hit(self.layout, self.stored(chain), start)

    def save(
        self, chain: Chain, blocks: Sequence[Blocks | None], at: Place | None = None
    ) -> Future[int]:
        """Stores each group's addressed blocks. Resolves to the leading tokens that are stored."""
        runtime = self._runtime()
        save = Save(runtime, self._lanes(runtime, chain, blocks), chain.tenant, at or Place.head())
        return runtime.saver.submit(save.run)

    def load(
        self, chain: Chain, blocks: Sequence[Blocks | None], start: int = 0, at: Place | None = None
    ) -> Future[int]:
        """Restores the longest prefix that the tables have room for, from the token `start` on.

        Resolves to its length, never less than `start`. Blocks written past it are zeroed.
        """
        runtime = self._runtime()
        load = Load(runtime, self._lanes(runtime, chain, blocks), start)
        return runtime.loaders.submit(load.run, (at or Place.head()).stamp)

    def resume(self, head: Chain) -> Place:
        """Marks `head` as used, and returns the place `at` which to save or load what follows it.

        Lengths and starts then count within each part, and no call pays for the parts before it.
        """
        at = Place.head()
        self._runtime().touch(np.concatenate(self._keys(head)), at.stamp)
        return at.after(head)

    def clear(self) -> None:
        """Removes this model's entries from every tier, for all processes."""
        self._runtime().clear(self._namespaces)

    def _keys(self, chain: Chain) -> list[Keys]:
        if chain.block_tokens != self.block_tokens:
            raise ValueError(
                f"the chain has blocks of {chain.block_tokens} tokens, not {self.block_tokens}"
            )
        return [
            chain.keys(namespace, group.block_tokens)
            for namespace, group in zip(self._namespaces, self.layout, strict=True)
        ]

    def _lanes(self, runtime: Runtime, chain: Chain, blocks: Sequence[Blocks | None]) -> list[Lane]:
        if len(blocks) != len(self.layout):
            raise ValueError(f"{len(blocks)} block tables for {len(self.layout)} groups")
        for given in filter(None, blocks):
            runtime.serve(given.mover)
        return list(map(Lane.of, self.layout, self._namespaces, self._keys(chain), blocks))
