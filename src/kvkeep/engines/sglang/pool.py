"""One of SGLang's host pools, and its pages in the store."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

from kvkeep.arrays import Mask
from kvkeep.cache.cache import Cache
from kvkeep.cache.job import Blocks, Place
from kvkeep.engines.outcome import tokens_moved
from kvkeep.engines.sglang.layout import flat_pages, page_views
from kvkeep.identity.chain import Chain
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Kind
from kvkeep.layout.pages import Pages
from kvkeep.store import Store
from kvkeep.transfer.choice import mover_for

Keys = Sequence[str]

_CONTEXT = 512  # pages; a remote finds a page by way of those just before it


class _Batch(NamedTuple):
    """SGLang moves a prompt in batches, which it cuts from one tensor of slots."""

    keys: Keys
    slots: torch.Tensor
    end: Place

    def is_followed_by(self, slots: torch.Tensor, prefix: Keys | None) -> bool:
        return (
            len(self.keys) == STORAGE_BATCH_SIZE
            and slots.data_ptr() == self.slots.data_ptr() + self.slots.nbytes
            and (prefix is None or prefix[-1:] == self.keys[-1:])
        )


class Pool:
    """Stored page by page, whatever its hit rule: SGLang names that anew in each lookup."""

    def __init__(self, store: Store, name: str, host: Any, page_tokens: int, replicated: bool):
        self._store, self._page_tokens, self._page_slots = store, page_tokens, host.page_size
        self._views = {f"{name}: {about}": view for about, view in page_views(host).items()}
        self._mover = mover_for(Pages(self._views))
        as_bytes = self._mover.pages.group(Kind.full(), page_tokens, replicated=replicated)
        self._group = replace(as_bytes, dtype=str(host.dtype).removeprefix("torch."))
        self.page_bytes = self._group.block_bytes
        self._caches: dict[Model, Cache] = {}
        self._thread = threading.local()

    def stored(self, model: Model, keys: Keys, prefix: Keys = ()) -> Mask:
        before = prefix[-_CONTEXT:] if self._store.settings.remote else ()
        chain, start = self._chain([*before, *keys]), len(before) * self._page_tokens
        return self.cache(model).stored(chain, start)[0][len(before) :]

    def move(
        self, model: Model, keys: Keys, slots: torch.Tensor, prefix: Keys | None, *, save: bool
    ) -> int:
        """Saves or loads the pages that follow `prefix`. Returns how many lead without a gap."""
        if len(slots) != len(keys) * self._page_slots:
            raise ValueError(f"{len(slots)} host slots cannot hold {len(keys)} pages")
        cache, chain = self.cache(model), self._chain(keys)
        # Going on from the last batch, without another look at the prefix, keeps the cost linear
        # and the whole chain of one age.
        last = getattr(self._thread, "last_batch", None)
        if last and last.is_followed_by(slots, prefix):
            place = last.end
        else:
            place = cache.resume(self._chain(prefix)) if prefix else Place.head()
        self._thread.last_batch = _Batch(keys, slots, place.after(chain))
        table = slots.cpu().numpy()[:: self._page_slots] // self._page_slots
        return self._run(cache, chain, Blocks(self._mover, table), place, save)

    def move_flat(self, model: Model, keys: Keys, rows: torch.Tensor, *, save: bool) -> int:
        """The same for pages outside the pool: `rows` are bytes, one flat page each."""
        blocks = Blocks(mover_for(flat_pages(self._views, rows)), np.arange(len(keys)))
        return self._run(self.cache(model), self._chain(keys), blocks, None, save)

    def record_prefill(
        self, model: Model, edge: Keys, tokens: int, restored: int, hit: int
    ) -> None:
        """`edge` are the pages on either side of the hit's end: no others tell why it ended."""
        before = max(hit // self._page_tokens - 1, 0)
        chain = Chain(np.pad(self._chain(edge).hashes, ((before, 0), (0, 0))), self._page_tokens)
        self.cache(model).record_prefill(chain, tokens, restored, hit - restored)

    def clear(self) -> None:
        for cache in list(self._caches.values()):
            cache.clear()

    def cache(self, model: Model) -> Cache:
        if model not in self._caches:
            self._caches[model] = self._store.open(model, [self._group])
        return self._caches[model]

    def _run(self, cache: Cache, chain: Chain, blocks: Blocks, at: Place | None, save: bool) -> int:
        done = cache.save(chain, [blocks], at=at) if save else cache.load(chain, [blocks], at=at)
        return tokens_moved(done) // self._page_tokens

    def _chain(self, keys: Keys) -> Chain:
        return Chain.from_keys(map(str.encode, keys), self._page_tokens)
