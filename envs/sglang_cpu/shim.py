"""CPU stand-ins for the few parts of SGLang's HiCache that exist only for GPUs."""

# ruff: noqa: PLC0415 - the order of these imports is the point
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock


def install():
    # SGLang otherwise finds its own address by routing towards a public DNS server.
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
    # Gloo otherwise listens on whatever address the host name resolves to.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The page-hash extension is built by this environment's ninja, and kept inside it.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", f"{sys.prefix}/torch_extensions")
    _stub_torchvision()

    from sglang.srt.layers.rotary_embedding import base as rope
    from sglang.srt.mem_cache.pool_host import base, mha

    rope._is_cpu = True  # or it imports a kernel from vLLM
    pinned = base.HostKVCache.__init__
    base.HostKVCache.__init__ = lambda *a, **kw: pinned(*a, **kw | {"pin_memory": False})
    mha.transfer_kv_direct = _copy_rows
    mha.transfer_kv_per_layer_direct_pf_lf = _load_layer
    mha.transfer_kv_all_layer_direct_lf_pf = _store_layers


def _stub_torchvision():
    """SGLang imports it for vision models only, and no wheel matches CPU torch."""
    import sglang  # noqa: F401
    from transformers.utils import is_torchvision_available

    if not is_torchvision_available():  # which transformers remembers, stub or not
        for name in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
            sys.modules[f"torchvision{name}"] = MagicMock(__spec__=None)


def _copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for src, dst in zip(src_layers, dst_layers, strict=True):
        dst[dst_indices] = src[src_indices]


def _load_layer(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    page, slot = src_indices // page_size, src_indices % page_size
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices] = host[page, layer_id, slot]


def _store_layers(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    page, slot = dst_indices // page_size, dst_indices % page_size
    layers = len(src_ptrs) // len(dst_ptrs)  # all K layers come first, then all V layers
    for index, device in enumerate(src_ptrs):
        dst_ptrs[index // layers][page, index % layers, slot] = device[src_indices]
