"""One model's KV in a store: the interface that engine adapters build on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import numpy as np

from kvkeep.arrays import Mask
from kvkeep.cache.diagnosis import diagnose
from kvkeep.cache.job import Blocks, Lane, Place
from kvkeep.cache.loading import Load
from kvkeep.cache.namespaces import Namespaces
from kvkeep.cache.runtime import Runtime
from kvkeep.cache.saving import Save
from kvkeep.identity.chain import Chain
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Layout, longest_hit
from kvkeep.metrics.events import Prefill
from kvkeep.metrics.series import UNNAMED
from kvkeep.tiers.entry import Selection
from kvkeep.tiers.remote.names import Shelf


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
        self._runtime, self._own = runtime, Namespaces.of(model, layout, runtime().seal.identity)
        self.block_tokens = self._own.block_tokens
        """The block size to build chains with."""
        self._introduce()

    @property
    def longest_wait(self) -> float:
        """The seconds that a lookup may wait for a remote."""
        remote = self._runtime().remote
        return remote.link.timeout if remote and remote.link.up else 0.0

    def stored(self, chain: Chain, start: int = 0) -> list[Mask]:
        """For each group, which of its blocks some tier holds.

        It may wait for a remote, up to its timeout, for the blocks from the token `start` on.
        """
        runtime = self._runtime()
        masks = list(map(runtime.stored, self._own.keys(chain)))
        if runtime.remote and longest_hit(self.layout, masks, start) < chain.tokens:
            searches = []
            for lane, mask in zip(self._lanes(runtime, chain), masks, strict=True):
                owned = np.arange(len(mask)) < start // lane.group.block_tokens
                searches.append(lane.search(~(mask | owned)))
            runtime.remote.find(searches)
            masks = [mask | search.found for mask, search in zip(masks, searches, strict=True)]
        return masks

    def held(self, chain: Chain) -> dict[str, list[Mask]]:
        """By the name of each local tier, and for each group, which blocks it holds."""
        runtime, keys = self._runtime(), self._own.keys(chain)
        return {
            tier.name: list(map(tier.contains, keys)) for tier in (runtime.memory, runtime.disk)
        }

    def lookup(self, chain: Chain, start: int = 0) -> int:
        """The leading tokens that a load would now restore, counting the engine's own `start`."""
        return longest_hit(self.layout, self.stored(chain, start), start)

    def save(
        self, chain: Chain, blocks: Sequence[Blocks | None], at: Place | None = None
    ) -> Future[int]:
        """Stores each group's addressed blocks. Resolves to the leading tokens that are stored."""
        runtime = self._runtime()
        save = Save(runtime, self._lanes(runtime, chain, blocks), at or Place.head())
        return runtime.saver.submit(save.run)

    def load(
        self,
        chain: Chain,
        blocks: Sequence[Blocks | None],
        start: int = 0,
        at: Place | None = None,
        *,
        prompt_tokens: int | None = None,
    ) -> Future[int]:
        """Restores the longest prefix that the tables have room for, from the token `start` on.

        Resolves to its length, never less than `start`. Blocks written past it are zeroed.
        Given `prompt_tokens`, it also does `record_prefill`.
        """
        runtime, leader = self._runtime(), self.model.is_leader
        load = Load(runtime, self._lanes(runtime, chain, blocks), start, leader=leader)

        def run() -> int:
            length = load.run((at or Place.head()).stamp)
            if prompt_tokens is not None and leader:
                self._record(runtime, chain, prompt_tokens, length - start, start)
            return length

        return runtime.loaders.submit(run)

    def prefetch(self, chain: Chain) -> Future[int]:
        """Brings the longest stored prefix into the fastest tier. Resolves to what is local."""
        runtime = self._runtime()
        lanes = self._lanes(runtime, chain)
        for lane in lanes:
            lane.table[:] = np.arange(len(lane.table))

        def fetch() -> int:
            Load(runtime, lanes, 0, leader=False).fetch(Place.head().stamp)
            wait([runtime.write_behind.barrier()], self.longest_wait)  # for what went to disk
            return longest_hit(self.layout, [runtime.stored(lane.keys) for lane in lanes])

        return runtime.loaders.submit(fetch)

    def resume(self, head: Chain) -> Place:
        """Marks `head` as used, and returns the place `at` which to save or load what follows it.

        Lengths and starts then count within each part, and no call pays for the parts before it.
        """
        at = Place.head()
        self._runtime().touch(np.concatenate(self._own.keys(head)), at.stamp)
        return at.after(head)

    def record_prefill(self, chain: Chain, tokens: int, restored: int, start: int = 0) -> None:
        """Counts a prompt of `tokens`, of which `restored` came from here after the engine's own
        `start`, and works out in the background why no more did.

        Call it once a request, not once a rank: after the load, and before the request's save.
        """
        self._record(self._runtime(), chain, tokens, restored, start)

    def clear(self) -> None:
        """Removes this model's entries from every tier, for all processes."""
        self._runtime().clear(Selection(self._own.ids))

    def _introduce(self) -> None:
        """Tells the journal whose the namespaces are, so that commands can name them."""
        for namespace in self._own.ids:
            self._runtime().metrics.introduce(namespace, self.model.name, self._own.describe())

    def _record(
        self, runtime: Runtime, chain: Chain, tokens: int, restored: int, start: int
    ) -> None:
        def record() -> None:
            miss = diagnose(runtime, self._own, chain, tokens, start + restored)
            runtime.metrics.record(self.model.name, Prefill(tokens, restored, miss))

        runtime.saver.submit(record)  # ahead of the save that will store what was missing

    def _lanes(
        self, runtime: Runtime, chain: Chain, blocks: Sequence[Blocks | None] | None = None
    ) -> list[Lane]:
        blocks = [None] * len(self.layout) if blocks is None else blocks
        if len(blocks) != len(self.layout):
            raise ValueError(f"{len(blocks)} block tables for {len(self.layout)} groups")
        for given in filter(None, blocks):
            runtime.serve(given.mover)
        shelves = (Shelf(self.model.name or UNNAMED, id_, chain.tenant) for id_ in self._own.ids)
        return list(map(Lane.of, self.layout, shelves, self._own.keys(chain), blocks))
