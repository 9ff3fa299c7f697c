"""One model's KV in a store: the interface that engine adapters build on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import numpy as np

from kvkeep.arrays import Keys, Mask
from kvkeep.cache import pinning
from kvkeep.cache.background.requests import Step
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
        runtime().pacer.refresh_soon()

    @property
    def longest_wait(self) -> float:
        """The seconds that a lookup may wait for a remote."""
        remote = self._runtime().remote
        return remote.link.timeout if remote and remote.link.up else 0.0

    def stored(self, chain: Chain, start: int = 0) -> list[Mask]:
        """For each group, which of its blocks some tier holds, leaving out tiers that are too slow.

        It may wait for a remote, up to its timeout, for the blocks from the token `start` on.
        """
        runtime, keys = self._runtime(), self._own.keys(chain)
        runtime.begin(self._step(keys))
        bypassed = runtime.pacer.bypassed(self._own.model)
        masks = [runtime.stored(group_keys, bypassed) for group_keys in keys]
        remote = runtime.remote
        if not remote or remote.name in bypassed:
            return masks
        if (at_stake := chain.tokens - longest_hit(self.layout, masks, start)) > 0:
            searches = []
            for lane, mask in zip(self._lanes(runtime, chain), masks, strict=True):
                owned = np.arange(len(mask)) < start // lane.group.block_tokens
                searches.append(lane.search(~(mask | owned)))
            runtime.pacer.search(remote, searches, at_stake)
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
        runtime, (group, *others) = self._runtime(), self.layout
        if others or group.kind.reach is not None or runtime.remote:
            return longest_hit(self.layout, self.stored(chain, start), start)
        # Here nothing after a gap can matter, which spares a miss most of the looking.
        keys = self._own.keys(chain)
        runtime.begin(self._step(keys))
        first, bypassed = start // group.block_tokens, runtime.pacer.bypassed(self._own.model)
        mask = runtime.stored_up_to_a_gap(keys[0], first, bypassed)
        return longest_hit(self.layout, [mask], start)

    def save(
        self,
        chain: Chain,
        blocks: Sequence[Blocks | None],
        at: Place | None = None,
        *,
        request: str | None = None,
    ) -> Future[int]:
        """Stores each group's addressed blocks. Resolves to the leading tokens that are stored.

        Eviction counts the load and the saves that name one `request` as one use.
        """
        runtime = self._runtime()
        lanes = self._lanes(runtime, chain, blocks)
        save = Save(runtime, lanes, self._step([lane.keys for lane in lanes], at, request))
        return _in_turn(lanes, runtime.saver.submit(save.run))

    def load(
        self,
        chain: Chain,
        blocks: Sequence[Blocks | None],
        start: int = 0,
        at: Place | None = None,
        *,
        request: str | None = None,
        prompt_tokens: int | None = None,
        may_bypass: bool = False,
    ) -> Future[int]:
        """Restores the longest prefix that the tables have room for, from the token `start` on.

        Resolves to its length, never less than `start`. Blocks written past it are zeroed.
        Given `prompt_tokens`, it also does `record_prefill`. Slow tiers are bypassed by the lookup,
        once for all ranks; `may_bypass` is for callers that make none.
        """
        runtime, leader = self._runtime(), self.model.is_leader
        lanes = self._lanes(runtime, chain, blocks)
        step = self._step([lane.keys for lane in lanes], at, request)
        bypassed = runtime.pacer.bypassed(self._own.model) if may_bypass else ()
        load = Load(runtime, lanes, step, start, leader=leader, bypassed=bypassed)

        def run() -> int:
            with runtime.write_behind.writer.giving_way():
                length = load.run()
            if prompt_tokens is not None and leader:
                self._record(runtime, chain, prompt_tokens, length - start, start)
            return length

        return _in_turn(lanes, runtime.loaders.submit(run))

    def prefetch(self, chain: Chain) -> Future[int]:
        """Brings the longest stored prefix into the fastest tier. Resolves to what is local."""
        runtime = self._runtime()
        lanes = self._lanes(runtime, chain)
        for lane in lanes:
            lane.table[:] = np.arange(len(lane.table))

        def fetch() -> int:
            Load(runtime, lanes, self._step([lane.keys for lane in lanes]), leader=False).fetch()
            wait([runtime.write_behind.barrier()], self.longest_wait)  # for what went to disk
            return longest_hit(self.layout, [runtime.stored(lane.keys) for lane in lanes])

        return runtime.loaders.submit(fetch)

    def resume(self, head: Chain) -> Place:
        """Marks `head` as used, and returns the place `at` which to save or load what follows it.

        Lengths and starts then count within each part, and no call pays for the parts before it.
        """
        at = Place.head()
        self._runtime().touch(self._step(self._own.keys(head), at))
        return at.after(head)

    def record_prefill(self, chain: Chain, tokens: int, restored: int, start: int = 0) -> None:
        """Counts a prompt of `tokens`, of which `restored` came from here after the engine's own
        `start`, and works out in the background why no more did.

        Call it once a request, not once a rank: after the load, and before the request's save.
        """
        self._record(self._runtime(), chain, tokens, restored, start)

    def pin(self, chain: Chain) -> int:
        """Keeps a prefix from eviction and expiry, for all processes, from when it is stored.

        Returns the leading tokens that are stored already.
        """
        return pinning.pin(self._runtime(), self._own, chain)

    def unpin(self, chain: Chain) -> bool:
        """Says whether exactly this prefix was pinned."""
        return pinning.unpin(self._runtime(), pinning.pin_id(self._own, chain))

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

    def _step(
        self, keys: Sequence[Keys], at: Place | None = None, request: str | None = None
    ) -> Step:
        return Step(self._own, keys, self.model.tp_rank, at, request)

    def _lanes(
        self, runtime: Runtime, chain: Chain, blocks: Sequence[Blocks | None] | None = None
    ) -> list[Lane]:
        blocks = [None] * len(self.layout) if blocks is None else blocks
        if len(blocks) != len(self.layout):
            raise ValueError(f"{len(blocks)} block tables for {len(self.layout)} groups")
        for given in filter(None, blocks):
            runtime.serve(given.mover)
        shelves = (Shelf(self._own.model, id_, chain.tenant) for id_ in self._own.ids)
        return list(map(Lane.of, self.layout, shelves, self._own.keys(chain), blocks))


def _in_turn(lanes: Sequence[Lane], copy: Future[int]) -> Future[int]:
    """Keeps the engine's thread here, if its device cannot serve it beside a copy."""
    if any(lane.mover and lane.mover.needs_idle_engine for lane in lanes):
        wait([copy])
    return copy
