"""The disk tier.

The same cases, in a running store whose tiers have room. A save ends when `flush` returns, and a
load finds nothing in memory or the page cache. The peers are LMCache's `fs_native` adapter, and the
`file` back end of SGLang 0.5.23 at its best page size, 64. Neither checksums, and their saves end
in the page cache, while kvkeep's end on the device. The limit is direct I/O on one allocated file,
which is faster than any write to new files. It and SGLang move 512 MiB at most.

The peers' saves vary twofold with the state of the page cache, so read each beside the others.
Saves miss where twice a peer's speed into the page cache is near or past what the device takes in
new files, which their profiles give. This virtual device takes them more slowly still while the
cores copy and checksum. It also idles until a save's first entry is sealed, or a load's is located.
A store that has just opened loads into new memory, which the kernel must first back and zero.
"""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.cases import FULL, HEADLINE, JUST_OPENED, NO_MEMORY, ROOM, Case
from benchmarks.limits import Device
from benchmarks.report import Cell
from benchmarks.wide import POOL_BYTES, Wide

_BEST_PAGE = 64


def run() -> list[Cell]:
    with (
        tempfile.TemporaryDirectory() as folder,
        peers.kvkeep() as own,
        peers.lmcache("disk", POOL_BYTES) as lmcache,
        peers.sglang() as sglang,
    ):
        columns = {"save": "Save", "load": "Cold load"}
        states = (ROOM, FULL, JUST_OPENED, NO_MEMORY)
        rivals = [partial(_file_back_end, sglang), lmcache.rounds]  # it wants 10 GB free to start
        limits = Device(HEADLINE.bytes, Path(folder, "device")).rounds_with_new_files
        return Wide("disk", columns, states, own, rivals, limits).cells()


def _file_back_end(sglang: peers.Host, case: Case) -> AbstractContextManager:
    if case.beside_writes:
        return nullcontext({})
    tokens = min(case.tokens, HEADLINE.bytes // case.shape.token_bytes)
    return sglang.rounds(replace(case, tokens=tokens, block_tokens=_BEST_PAGE), [peers.SGLANG])
