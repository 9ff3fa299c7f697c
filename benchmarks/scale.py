"""A million entries, and a million tokens

Two full disk tiers, of ten thousand entries and of a million, take turns. The prompts that are
looked up and saved are real. The other entries are rows of the ledger with random keys, each with
an empty file or a link to one. "After a kill" is with the lock file that a killed process leaves.
The long prompt has 16-token blocks of 4 KiB, so that keys and indexes take the time, not copies.
"""

import itertools
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.profiles import Figure, median, milliseconds
from benchmarks.report import Cell, progress, sized
from kvkeep import Model, Store
from kvkeep.cache.bound import BoundCache
from kvkeep.inspection import snapshot_of
from kvkeep.tiers.disk.ledger import Ledger
from kvkeep.tiers.disk.quota import Quota, file_size
from kvkeep.tiers.entry import PAGE, Entry, Slot
from kvkeep.tiers.records.database import Database
from kvkeep.tiers.records.folder import SHARDS, Folder

_BLOCK_TOKENS, _PROMPT_TOKENS = 16, 2048
_ROUNDS = 41
_FILLED_AT_ONCE = 50_000
_prompts = itertools.count()


def run() -> list[Cell]:
    return _many_entries(*sized((10_000, 1_000_000), (5000, 10_000))) + _long_prompt(
        *sized((100_000, 1_000_000), (1600, 16_000))
    )


class _FullTier:
    def __init__(self, folder: str, entries: int) -> None:
        progress(f"filling a tier with {entries:,} entries")
        self.open = partial(Store, folder, 0, entries * file_size(PAGE), write_limit=0)
        self._folder, self._saved = Folder(Path(folder)), []
        self.open().close()
        self._fill(entries)

    def evict(self, cache: BoundCache) -> Figure:
        self._saved.append(tokens := _new_prompt(_PROMPT_TOKENS))
        return _checked(lambda: cache.save(tokens, _table(tokens)).result(), len(tokens))

    def hit(self, cache: BoundCache) -> Figure:
        return _checked(partial(cache.lookup, self._saved.pop(0)), _PROMPT_TOKENS)

    def miss(self, cache: BoundCache) -> Figure:
        return _checked(partial(cache.lookup, _new_prompt(_PROMPT_TOKENS)), 0)

    def opening(self, *, killed: bool) -> Figure:
        self.kill(killed)
        return milliseconds(lambda: self.open().close())

    def stats(self, *, killed: bool) -> Figure:
        self.kill(killed)
        return milliseconds(partial(snapshot_of, self._folder.path.parent))

    def kill(self, killed: bool) -> None:
        if killed:
            (self._folder.owners / "killed").touch()

    def _fill(self, entries: int) -> None:
        folder, random = self._folder, np.random.default_rng(0)
        ledger, space = Database(folder.records / "ledger.db"), partial(Quota, folder)
        for shard in range(SHARDS):
            folder.draft(shard << 8)
        ids = np.sort(random.integers(2**62, size=entries)).tolist()
        with closing(Ledger(ledger, folder.owners, space, None)) as index:
            for start in range(0, entries, _FILLED_AT_ONCE):
                batch = ids[start : start + _FILLED_AT_ONCE]
                keys = random.bytes(32 * len(batch))
                slots = [
                    Slot(id_, 0, _filler(keys[32 * n : 32 * n + 32])) for n, id_ in enumerate(batch)
                ]
                index.adopt(slots, 1 + start)
        for id_ in ids[:_FILLED_AT_ONCE]:  # the coldest, which will be evicted
            Path(folder.file(id_)).touch()
        for shard, others in itertools.groupby(sorted(ids[_FILLED_AT_ONCE:], key=_shard), _shard):
            first, *rest = (f"{folder.path}/{shard:02x}/{id_:016x}.kv" for id_ in others)
            Path(first).touch()
            for path in rest:
                os.link(first, path)  # several times as quick as a new file


def _shard(id_: int) -> int:
    return (id_ >> 8) % SHARDS


def _filler(keys: bytes) -> Entry:
    return Entry(bytes(16), bytes(16), keys[:16], 0, PAGE, keys[16:])


def _many_entries(few: int, many: int) -> list[Cell]:
    cells = []
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        tiers = [_FullTier(small, few), _FullTier(large, many)]
        for killed, case in ((False, ""), (True, ", after a kill")):
            for what, call in (("Open and close", _FullTier.opening), ("`stats`", _FullTier.stats)):
                less, more = _in_turns([partial(call, tier, killed=killed) for tier in tiers], 5)
                name, beside = f"{what}, {many:,} entries{case}", {f"{few:,} entries": less}
                cells.append(Cell.at_most(100, "ms", name, more, beside=beside))
            with ExitStack() as stack:
                for tier in tiers:
                    tier.kill(killed)
                caches = [_bind(stack.enter_context(t.open()), _PROMPT_TOKENS) for t in tiers]
                for what, call in (
                    ("Save that evicts", _FullTier.evict),
                    ("Lookup, hit", _FullTier.hit),
                    ("Lookup, miss", _FullTier.miss),
                ):
                    calls = list(map(partial(partial, call), tiers, caches))
                    less, more = _in_turns(calls, sized(_ROUNDS, 3))
                    name = f"{what}, {many:,} entries{case}"
                    cells.append(_within(2, name, more, f"{few:,} entries", less))
    return cells


def _long_prompt(short: int, long: int) -> list[Cell]:
    cells = []
    for tier in ("memory", "disk"):
        progress(f"saving and loading {long:,} tokens, {tier}")
        rounds = [[_round_trip(tier, tokens) for tokens in (short, long)] for _ in range(3)]
        for step in rounds[0][0]:
            less, more = (median(trips[which][step] for trips in rounds) for which in (0, 1))
            name = f"{step} of {long:,} tokens, {tier}"
            cells.append(_within(2 * long // short, name, more, f"{short:,} tokens", less))
    return cells


def _round_trip(tier: str, length: int) -> dict[str, Figure]:
    tokens = _new_prompt(length)
    blocks, budgets = _table(tokens), {"memory": 0, "disk": 0, tier: "1GiB"}
    kv = torch.randint(2**62, (len(blocks), PAGE // 8))
    saved = kv.clone()
    with tempfile.TemporaryDirectory() as folder, Store(folder, **budgets) as store:
        store.prepare(kv.nbytes)
        cache = store.bind([kv], Model("scale", "none"), _BLOCK_TOKENS)
        times = {"Save": _checked(lambda: cache.save(tokens, blocks).result(), length)}
        times["Lookup"] = _checked(partial(cache.lookup, tokens), length)
        kv.zero_()
        times["Load"] = _checked(lambda: cache.load(tokens, blocks).result(), length)
    if not torch.equal(kv, saved):
        raise AssertionError("the load gave other bytes")
    return times


def _bind(store: Store, tokens: int) -> BoundCache:
    kv = torch.ones(tokens // _BLOCK_TOKENS, PAGE // 4)
    return store.bind([kv], Model("scale", "none"), _BLOCK_TOKENS)


def _new_prompt(length: int) -> list[int]:
    return [next(_prompts), *range(1, length)]


def _table(tokens: list[int]) -> np.ndarray:
    return np.arange(len(tokens) // _BLOCK_TOKENS)


def _checked(call: Callable[[], int], expected: int) -> Figure:
    results = []
    time = milliseconds(lambda: results.append(call()))
    if results != [expected]:
        raise AssertionError(f"a call gave {results[0]} tokens, not {expected}")
    return time


def _in_turns(calls: list[Callable[[], Figure]], rounds: int) -> list[Figure]:
    turns = [[call() for call in calls] for _ in range(rounds)]
    return list(map(median, zip(*turns, strict=True)))


def _within(times: int, what: str, ours: Figure, base: str, less: Figure) -> Cell:
    goal, met = f"≤ {times}× {base}", ours <= times * less
    return Cell(what, "ms", ours, goal=goal, met=met, beside={base: less}, less_is_better=True)
