"""SGLang's storage interface, translated."""

import collections
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKOnlyPoolHost, MHATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics

from kvkeep.arrays import Mask, leading
from kvkeep.engines.sglang.hits import hit_of
from kvkeep.engines.sglang.identity import Identity
from kvkeep.engines.sglang.layout import page_views
from kvkeep.engines.sglang.pool import Keys, Pool
from kvkeep.engines.sglang.requests import Requests
from kvkeep.engines.sglang.settings import open_store

Info: TypeAlias = HiCacheStorageExtraInfo | None

_SHARDED = (MambaPoolHost, MHATokenToKOnlyPoolHost, MHATokenToKVPoolHost)  # even beside MLA
_MOST_UNREPORTED = 4096  # transfers; nobody asks for them unless metrics are on


class KVKeepStorage(HiCacheStorage):  # type: ignore[misc]
    """SGLang calls it from three threads at once, and from the scheduler's."""

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        extra = config.extra_config or {}
        extra["interface_v1"] = 1  # read after this returns: spares every page a staging copy
        self._config = config
        self._store = open_store(extra)
        self._identity = Identity(config, self._store.settings.dir)
        # None for a pool that holds no bytes, and so lacks none.
        self._pools: dict[PoolName, Pool | None] = {}
        self._transfers = collections.deque[tuple[bool, int, float]](maxlen=_MOST_UNREPORTED)
        self._requests: Requests | None = None

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.mem_pool_host = mem_pool_host
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: PoolName) -> None:
        pool = None
        if page_views(host_pool):
            # Keys stand for the main pool's pages, whatever a side pool calls a page.
            page_tokens = getattr(self, "mem_pool_host", host_pool).page_size
            replicated = self._config.is_mla_model and not isinstance(host_pool, _SHARDED)
            pool = Pool(self._store, str(host_pool_name), host_pool, page_tokens, replicated)
        self._pools[host_pool_name] = pool

    def on_host_pools_registered(self) -> None:
        self._open_caches()
        config = self._config
        if config.tp_rank == config.pp_rank == config.attn_cp_rank == 0:
            record = partial(self._store.record, config.model_name)
            self._requests = Requests(self._identity, self._pools[PoolName.KV], record)

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: Keys, extra_info: Info = None) -> int:
        return leading(self._stored(PoolName.KV, keys, extra_info))

    def batch_exists_v2(
        self, keys: Keys, pool_transfers: list[PoolTransfer] | None = None, extra_info: Info = None
    ) -> PoolTransferResult:
        return hit_of(keys, pool_transfers or (), partial(self._stored, info=extra_info))

    def batch_get_v1(
        self, keys: Keys, host_indices: torch.Tensor, extra_info: Info = None
    ) -> list[bool]:
        return self._move(PoolName.KV, keys, host_indices, extra_info, save=False)

    def batch_set_v1(
        self, keys: Keys, host_indices: torch.Tensor, extra_info: Info = None
    ) -> list[bool]:
        return self._move(PoolName.KV, keys, host_indices, extra_info, save=True)

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: Info = None
    ) -> dict[str, list[bool]]:
        return {
            t.name: self._move(t.name, t.keys or (), t.host_indices, extra_info, save=False)
            for t in transfers
        }

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: Info = None
    ) -> dict[str, list[bool]]:
        return {
            t.name: self._move(t.name, t.keys or (), t.host_indices, extra_info, save=True)
            for t in transfers
        }

    def get(
        self, key: str, target_location: torch.Tensor | None = None, target_sizes: object = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_get(
        self,
        keys: Keys,
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: object = None,
    ) -> list[torch.Tensor | None]:
        targets = target_locations or [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
        return [
            target if self._move_flat(key, target, save=False) else None
            for key, target in zip(keys, targets, strict=True)
        ]

    def set(
        self,
        key: str,
        value: torch.Tensor | None = None,
        target_location: torch.Tensor | None = None,
        target_sizes: object = None,
    ) -> bool:
        page = target_location if value is None else value
        if page is None:
            raise ValueError("there is no page to store: pass it as value")
        return self._move_flat(key, page.contiguous(), save=True)

    def batch_set(
        self,
        keys: Keys,
        values: Sequence[torch.Tensor] | None = None,
        target_locations: Sequence[torch.Tensor] | None = None,
        target_sizes: object = None,
    ) -> bool:
        pages = values or target_locations or ()
        return all(self.set(key, page) for key, page in zip(keys, pages, strict=True))

    def get_stats(self) -> StorageMetrics | None:
        """The transfers since the last call, in pages and GB/s. Runs on every scheduler turn."""
        if not self._transfers:
            return None
        stats = StorageMetrics()
        while self._transfers:
            saved, pages, rate = self._transfers.popleft()
            (stats.backup_pgs if saved else stats.prefetch_pgs).append(pages)
            (stats.backup_bandwidth if saved else stats.prefetch_bandwidth).append(rate)
        return stats

    def flush(self) -> int:
        """Waits until accepted writes are on disk, and returns how many were dropped."""
        return self._store.flush()

    def clear(self) -> None:
        """Removes this model's pages. Those of other models, and all other files, stay."""
        self._open_caches()
        for pool in filter(None, self._pools.values()):
            pool.clear()

    def close(self) -> None:
        if self._requests:
            self._requests.close()
        self._store.close()

    def _open_caches(self) -> None:
        if model := self._identity.current():
            for pool in filter(None, self._pools.values()):
                pool.cache(model)

    def _stored(self, name: PoolName, keys: Keys, info: Info = None) -> Mask:
        model, pool = self._identity.current(), self._pools[name]
        if not (model and pool):
            return np.full(len(keys), bool(model))
        return pool.stored(model, keys, (info and info.prefix_keys) or ())

    def _move(
        self, name: PoolName, keys: Keys, slots: torch.Tensor, info: Info, *, save: bool
    ) -> list[bool]:
        model, pool = self._identity.current(), self._pools[name]
        if not (model and pool and keys):
            return [bool(model)] * len(keys)
        began = time.perf_counter()
        if moved := pool.move(model, keys, slots, info and info.prefix_keys, save=save):
            rate = moved * pool.page_bytes / (time.perf_counter() - began) / 1e9
            self._transfers.append((save, moved, rate))
        return [True] * moved + [False] * (len(keys) - moved)

    def _move_flat(self, key: str, page: torch.Tensor, *, save: bool) -> bool:
        model, pool = self._identity.current(), self._pools[PoolName.KV]
        if not (model and pool):
            return bool(model)
        if page.nbytes != pool.page_bytes:
            raise ValueError(f"a page has {pool.page_bytes} bytes, not {page.nbytes}")
        return bool(pool.move_flat(model, [key], page.view(1, -1).view(torch.uint8), save=save))
