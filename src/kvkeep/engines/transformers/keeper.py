"""A live model's dealings with a store, which outlast single calls."""

import os
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvkeep.cache.cache import Cache
from kvkeep.engines.transformers.identity.model import Identity, name_of
from kvkeep.engines.transformers.probe import Traits, probe
from kvkeep.engines.transformers.prompts import BLOCK_TOKENS, Prompts
from kvkeep.engines.transformers.recording import Save
from kvkeep.engines.transformers.reuse import UncacheableError
from kvkeep.identity.model import Model
from kvkeep.metrics.events import Event
from kvkeep.store import Store

_MOST_BINDINGS = 64  # adapters come back, while the weights of a past training step do not
_MOST_HELD_BYTES = 64 << 20  # of finished calls' KV, when another call starts


@dataclass(frozen=True)
class Binding:
    """The store's KV for the model in one of its states."""

    kept: Cache
    traits: Traits

    def check(self, prompts: Prompts, cache: Any) -> None:
        if prompts.columns - min(prompts.pads) >= (limit := self.traits.limit).tokens:
            raise UncacheableError(f"from {limit.tokens} tokens on, {limit.cause}")
        if any(prompts.pads) and not self.traits.takes_padding:
            raise UncacheableError(
                "the batch is padded, and the model has recurrent or chunked layers"
            )
        if self.traits.recurrent and any(getattr(x, "record_past", False) for x in cache.layers):
            raise UncacheableError("the call verifies drafts with recurrent layers")


class _Pending(NamedTuple):
    first_block: bytes
    size: int
    pid: int
    """A forked child has its parent's futures, but not the threads that would finish them."""


class Keeper:
    def __init__(self, model: Any, store: Store) -> None:
        self.model, self._store = model, store
        self._identity = Identity(model)
        self._bindings: dict[Model, Binding | str] = {}
        self._lock = threading.Lock()
        self._pending: dict[Future[int], _Pending] = {}

    def bind(self) -> Binding:
        """The binding for the model as it is now, unless a weight was written silently."""
        if self._store.closed:
            raise UncacheableError("the store is closed")
        with self._lock:
            binding = (
                self._bindings.get(self._identity.read())
                # What changes a setting, as merging an adapter does, often writes weights too.
                or self._bindings.get(self._identity.read(thorough=True))
                or self._open()
            )
        if isinstance(binding, str):
            raise UncacheableError(binding)
        return binding

    def confirm(self, binding: Binding) -> bool:
        """Right after `bind`: whether it holds for every byte of the weights."""
        return self._identity.reread_weights() == binding.kept.model.weights

    def save(self, binding: Binding, saves: list[Save], *, thorough: bool) -> list[Future[int]]:
        """Saves nothing if the model has changed. `thorough` reads every byte of its weights."""
        if self._store.closed or not self._still_fits(binding, thorough=thorough):
            return []
        futures = []
        for chain, blocks in saves:
            future = binding.kept.save(chain, blocks)
            pages = [own.mover.pages for own in blocks if own]
            size = sum(own.blocks * own.block_bytes for own in pages)
            self._pending[future] = _Pending(chain.hashes[0].tobytes(), size, os.getpid())
            future.add_done_callback(self._pending.pop)
            futures.append(future)
        return futures

    def record(self, event: Event) -> None:
        if not self._store.closed:
            self._store.record(name_of(self.model), event)

    def await_saves(self, prompts: Prompts | None = None) -> None:
        """Waits for the saves that these prompts may hit, or for all if they hold much memory."""
        pid = os.getpid()
        pending = {future: save for future, save in self._pending.copy().items() if save.pid == pid}
        if prompts and sum(save.size for save in pending.values()) <= _MOST_HELD_BYTES:
            heads = {
                prompts.chain(row, tokens[: prompts.pads[row] + BLOCK_TOKENS]).hashes.tobytes()
                for row, tokens in enumerate(prompts.tokens if pending else ())
            }
            pending = {
                future: save for future, save in pending.items() if save.first_block in heads
            }
        wait(pending)

    def _still_fits(self, binding: Binding, *, thorough: bool) -> bool:
        try:
            return self._identity.read(thorough=thorough) == binding.kept.model
        except UncacheableError:
            return False

    def _open(self) -> Binding | str:
        binding: Binding | str
        try:
            traits = probe(self.model)
        except UncacheableError as reason:
            model, binding = self._identity.read(), str(reason)
        else:
            # Read after the probe: a forward pass may set buffers up, or reset them.
            model = self._identity.read()
            layout = [layers.group() for layers in traits.groups]
            binding = self._bindings.get(model) or Binding(self._store.open(model, layout), traits)
        self._bindings[model] = binding
        if len(self._bindings) > _MOST_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        return binding
