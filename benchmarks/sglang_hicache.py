"""Times a HiCache storage back end through SGLang's own host pool and cache controller.

    .envs/sglang/bin/python -m benchmarks.sglang_hicache --backend file --page-size 16

The KV has Llama-3-8B's shape. Every repetition has fresh keys and bytes, and every read is compared
with what was written. Reads include their lookup; writes include `flush()` where there is one.
Prints one JSON object of medians, in which 1 GB is 1e9 bytes.
"""

import argparse
import ctypes
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from envs.sglang_cpu.rig import LAYOUTS, Rig

# isort: split
import torch
from sglang.srt.mem_cache.utils import get_hash_str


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


def drop_page_cache(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def keep_freed_memory():
    """Makes glibc reuse freed buffers, as torch's pinned allocator does on a GPU server.

    Otherwise the `file` back end's staging pages would fault in anew on every read.
    """
    m_trim_threshold, m_mmap_max = -1, -4  # from <malloc.h>
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, -1)
    libc.mallopt(m_mmap_max, 0)


def measure(backend, page_size, args):
    rig = Rig(args.tokens, page_size, args.layout)
    elements = rig.host.get_dummy_flat_data_page().numel()
    pages = torch.randn(args.tokens // page_size, elements, dtype=torch.bfloat16)
    gigabytes, samples = pages.nbytes / 1e9, defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="hicache-", dir=args.dir) as folder:
        os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = folder
        rig.attach(backend)
        for _ in range(args.reps):
            pages.view(torch.int16).add_(1)  # so that stale or deduplicated data cannot pass
            keys = get_hash_str(list(range(args.tokens)), os.urandom(32).hex(), page_size)
            samples["set_gbps"].append(gigabytes / time_set(rig, keys, pages))
            samples["get_warm_gbps"].append(gigabytes / time_get(rig, keys, pages))
            samples["exists_keys_per_s"].append(exists_rate(rig, keys))
            rig.detach()
            drop_page_cache(folder)
            rig.attach(backend)
            samples["get_cold_gbps"].append(gigabytes / time_get(rig, keys, pages))
        rig.detach()
    return {name: round(statistics.median(values), 2) for name, values in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="file", choices=["file"])
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--layout", default=LAYOUTS[0], choices=LAYOUTS)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--reps", type=int, default=5)
    parser.add_argument("--dir", help="where to make the temporary data folder")
    args = parser.parse_args()
    if min(args.tokens, args.page_size, args.reps) < 1 or args.tokens % args.page_size:
        parser.error("sizes must be positive, and --tokens a multiple of --page-size")
    torch.set_num_threads(1)  # as in the scheduler process of a GPU server
    keep_freed_memory()
    print(json.dumps(vars(args) | measure(args.backend, args.page_size, args)))


if __name__ == "__main__":
    main()
