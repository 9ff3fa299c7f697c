"""SGLang's cache controller and host pool, with no model and no scheduler."""

import json
import threading

import torch
from sglang.srt.managers.cache_controller import PrefetchOperation
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageExtraInfo
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_only_group
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

LAYOUTS = ["page_first_direct", "page_first", "layer_first", "page_head"]


class Rig:
    """One rank's way to storage, driven from the calling thread as SGLang's own threads do."""

    def __init__(self, tokens, page_size, layout, layers=32, heads=8, head_size=128):
        settings = ServerArgs(
            model_path="dummy",  # SGLang's name for "load no model"
            device="cpu",
            page_size=page_size,
            # Host pages for each device page, of which there is one; page_head needs one a layer.
            hicache_ratio=max(tokens // page_size, layers),
            hicache_mem_layout=layout,
        )
        publish(settings, role="scheduler", ranks=SpawnRanks(world_rank=0))
        device = MHATokenToKVPool(
            size=page_size,
            page_size=page_size,
            dtype=torch.bfloat16,
            head_num=heads,
            head_dim=head_size,
            layer_num=layers,
            device="cpu",
            enable_memory_saver=False,
        )
        self._group = build_kv_only_group(
            page_size=page_size,
            kv_pool=device,
            use_mla=False,
            full_layer_mapping={layer: layer for layer in range(layers)},
        )
        self.host = self._group.anchor_entry.host_pool
        self.slots = self.host.alloc(tokens)
        allocator = TokenToKVPoolAllocator(page_size, device.dtype, "cpu", device, need_sort=False)
        self.controller = HybridCacheController(
            allocator, self._group, page_size, None, threading.Event(), io_backend="direct"
        )

    @property
    def backend(self):
        return self.controller.storage_backend

    def attach(self, backend, extra_config=None, model_name=None):
        text = extra_config and json.dumps(extra_config)
        extra, *_, self._pass_prefix_keys = self.controller.parse_storage_backend_extra_config(text)
        self.controller.attach_storage_backend(
            backend,
            model_name=model_name,
            storage_backend_extra_config=extra,
            host_pools=self._group.entries,
        )

    def detach(self):
        self.controller.detach_storage_backend()

    def exists(self, keys):
        return self.backend.batch_exists(keys, self._info([]))

    def set(self, keys, start=0):
        """Writes the pages from `start` on, and says whether the back end took them all."""
        return all(self.controller.page_set_func(*batch) for batch in self._batches(keys, start))

    def get(self, keys, start=0):
        """Reads the pages from `start` on, up to the first that fails, and counts them."""
        operation, read = PrefetchOperation("rig", []), 0
        for batch in self._batches(keys, start):
            read += (pages := self.controller.page_get_func(operation, *batch))
            if pages < len(batch[0]):
                break
        return read

    def _batches(self, keys, start):
        size = self.host.page_size
        for first in range(start, len(keys), STORAGE_BATCH_SIZE):
            batch = keys[first : first + STORAGE_BATCH_SIZE]
            slots = self.slots[first * size : (first + len(batch)) * size]
            yield batch, slots, self._info(keys[:first])

    def _info(self, prefix):
        return HiCacheStorageExtraInfo(prefix_keys=prefix if self._pass_prefix_keys else None)
