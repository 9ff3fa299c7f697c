"""Times a HiCache storage back end through SGLang's own host pool and cache controller.

    .envs/sglang/bin/python -m benchmarks.sglang_hicache --compare --page-size 16

The KV has Llama-3-8B's shape. Every repetition has fresh keys and bytes, and every read is compared
with what was written. Reads include their lookup; writes include `flush()` where there is one.
Prints one JSON object of medians, in which 1 GB is 1e9 bytes. Files go under TMPDIR.
"""

import argparse
import ctypes
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from envs.sglang_cpu.rig import LAYOUTS, Rig

# isort: split
import torch
from sglang.srt.mem_cache.utils import get_hash_str

from benchmarks.contest import medians
from benchmarks.limits import Device, Memcpy
from benchmarks.workload import drop_page_cache
from kvkeep.engines.sglang.launch import EXTRA_CONFIG

BACKENDS = {"kvkeep": ("dynamic", EXTRA_CONFIG), "file": ("file",)}


def time_set(rig, keys, pages):
    for start, page in zip(page_starts(rig), pages, strict=True):
        rig.host.set_from_flat_data_page(start, page)
    began = time.perf_counter()
    if not rig.set(keys) or (hasattr(rig.backend, "flush") and rig.backend.flush()):
        sys.exit("the back end dropped a write")
    return time.perf_counter() - began


def time_get(rig, keys, pages):
    rig.host.kv_buffer.zero_()
    began = time.perf_counter()
    found, read = rig.exists(keys), rig.get(keys)
    seconds = time.perf_counter() - began
    if not found == read == len(keys):
        sys.exit(f"of {len(keys)} pages, the back end found {found} and read {read}")
    for start, page in zip(page_starts(rig), pages, strict=True):
        if not torch.equal(rig.host.get_data_page(start).view(torch.int64), page.view(torch.int64)):
            sys.exit(f"the page at slot {start} came back with other bytes")
    return seconds


def exists_rate(rig, keys):
    calls, began = 0, time.perf_counter()
    while (seconds := time.perf_counter() - began) < 0.1:
        rig.exists(keys)
        calls += 1
    return calls * len(keys) / seconds


def page_starts(rig):
    return rig.slots[:: rig.host.page_size].tolist()


def keep_freed_memory():
    """Makes glibc reuse freed buffers, as torch's pinned allocator does on a GPU server.

    Otherwise the `file` back end's staging pages would fault in anew on every read.
    """
    m_trim_threshold, m_mmap_max = -1, -4  # from <malloc.h>
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


def round_trip(rig, pages, backend):
    pages.view(torch.int16).add_(1)  # so that stale or deduplicated data cannot pass
    keys = get_hash_str(list(range(len(rig.slots))), os.urandom(32).hex(), rig.host.page_size)
    gigabytes = pages.nbytes / 1e9
    with tempfile.TemporaryDirectory(prefix="hicache-") as folder:
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = folder
        rig.attach(*BACKENDS[backend])
        figures = {
            "set_gbps": gigabytes / time_set(rig, keys, pages),
            "get_warm_gbps": gigabytes / time_get(rig, keys, pages),
            "exists_keys_per_s": exists_rate(rig, keys),
        }
        rig.detach()
        drop_page_cache(Path(folder))
        rig.attach(*BACKENDS[backend])
        figures["get_cold_gbps"] = gigabytes / time_get(rig, keys, pages)
        rig.detach()
    return figures


def hardware(size, folder):
    device, memcpy = Device(size, folder / "device"), Memcpy(size)

    def on_device(in_flight):
        rates = device.round_trip(in_flight)
        return {"set_gbps": rates["save"], "get_cold_gbps": rates["load"]}

    limits = {f"device, {n} in flight": partial(on_device, n) for n in (4, 16)}
    return limits | {"memcpy": lambda: {"get_warm_gbps": memcpy.whole()["load"]}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="kvkeep", choices=BACKENDS)
    parser.add_argument("--compare", action="store_true", help="add `file` and the hardware")
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--layout", default=LAYOUTS[0], choices=LAYOUTS)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--reps", type=int, default=5)
    args = parser.parse_args()
    if min(args.tokens, args.page_size, args.reps) < 1 or args.tokens % args.page_size:
        parser.error("sizes must be positive, and --tokens a multiple of --page-size")
    torch.set_num_threads(1)  # as in the scheduler process of a GPU server
    keep_freed_memory()

    rig = Rig(args.tokens, args.page_size, args.layout)
    elements = rig.host.get_dummy_flat_data_page().numel()
    pages = torch.randn(args.tokens // args.page_size, elements, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        contenders = {args.backend: partial(round_trip, rig, pages, args.backend)}
        if args.compare:
            contenders["file"] = partial(round_trip, rig, pages, "file")
            contenders |= hardware(pages.nbytes, Path(folder))
        results = medians(contenders, args.reps)
    own = {measure: figures.pop(args.backend) for measure, figures in results.items()}
    print(json.dumps(own | {"others": results}))


if __name__ == "__main__":
    main()
