"""SGLang's pools in small sizes, and back ends over them."""

import secrets
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache import memory_pool as device
from sglang.srt.mem_cache import memory_pool_host as v4
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost, make_dsa_indexer_pool_decl
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost, MambaStateBufferInfo
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKOnlyPoolHost
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.runtime_context import SpawnRanks, get_context, publish
from sglang.srt.server_args import ServerArgs

from envs.sglang_cpu.rig import Rig
from kvkeep.engines.sglang import KVKeepStorage
from kvkeep.engines.sglang.launch import EXTRA_CONFIG

PAGES, LAYERS = 24, 3
OPEN = []
"""What to call at the end of the test."""

_SMALL = {"layer_num": LAYERS, "device": "cpu", "enable_memory_saver": False}


def launch(**flags):
    """Starts over with SGLang's settings, as if `flags` had been resolved from a command line."""
    publish(ServerArgs("dummy", device="cpu"), role="scheduler", ranks=SpawnRanks(world_rank=0))
    get_context().override("test", hicache_ratio=PAGES, **flags)


def backend(pool, side_pools=None, **config):
    defaults = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "model_name": None}
    defaults |= {"attn_cp_rank": 0, "attn_cp_size": 1, "is_mla_model": False}
    defaults |= {"enable_storage_metrics": False, "is_page_first_layout": False}
    storage = KVKeepStorage(HiCacheStorageConfig(**defaults | config), {})
    OPEN.append(storage.close)
    storage.register_mem_pool_host(pool)
    for name, side in (side_pools or {}).items():
        storage.register_mem_host_pool_v2(side, name)
    storage.on_host_pools_registered()
    return storage


def rig(pages, page_size=1, layout="page_first", **extra):
    made = Rig(pages * page_size, page_size, layout, layers=2, heads=2, head_size=128)
    made.attach("dynamic", EXTRA_CONFIG | extra)
    OPEN.append(made.detach)
    made.host.kv_buffer.normal_()
    return made


def keys(count):
    return get_hash_str(list(range(count)), secrets.token_hex(32), 1)


def slots(pool, pages):
    return (
        torch.tensor(list(pages))[:, None] * pool.page_size + torch.arange(pool.page_size)
    ).ravel()


def _host(pool, layout):
    get_context().override("test", hicache_mem_layout=layout)
    return build_kv_host_pool(kv_pool=pool, page_size=pool.page_size)


def mha(layout="page_first", page=4, dtype=torch.bfloat16, **shape):
    return _host(device.MHATokenToKVPool(page, page, dtype, 2, 16, **_SMALL | shape), layout)


def mla(layout="page_first", page=4):
    return _host(device.MLATokenToKVPool(page, page, torch.bfloat16, 32, 8, **_SMALL), layout)


def keys_only(layout):
    pool = device.MHATokenToKOnlyPool(4, 4, torch.bfloat16, 1, 16, **_SMALL)
    return MHATokenToKOnlyPoolHost(pool, mha(layout), layout, pin_memory=False)


def indexer(layout):
    shape = {"qk_rope_head_dim": 64, "index_head_dim": 128, "kv_cache_dim": 576}
    pool = device.DSATokenToKVPool(64, 64, 512, torch.bfloat16, **shape, **_SMALL)
    return DSAIndexerPoolHost(
        make_dsa_indexer_pool_decl(pool), _host(pool, layout), pin_memory=False
    )


def mamba(layout="page_first"):
    state = MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 2, 2, 8, 8),
        conv=(torch.zeros(LAYERS, 2, 7, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(2, 5, dtype=torch.int64),),
    )
    return MambaPoolHost(state, PAGES, 0, device_capacity=1, pin_memory=False, layout=layout)


def compressed(layout="page_first"):
    buffers = [torch.zeros(2, 96, dtype=torch.uint8) for _ in range(LAYERS)]
    return v4.DeepSeekV4PagedHostPool("c4", buffers, 96, PAGES, 4, layout, pin_memory=False)


def compressor_state(layout):
    scores = SimpleNamespace(kv_score=torch.zeros(8, 16))
    states = [SimpleNamespace(ring_size=4, kv_score_buffer=scores)] * LAYERS
    return v4.DeepSeekV4StateHostPool("state", states, PAGES, 4, layout, pin_memory=False)


def logical():
    return v4.LogicalHostPool(PAGES * 4, 4)
