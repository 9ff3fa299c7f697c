"""What a remote promises besides. Here each store is a machine, with a folder of its own."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from kvkeep.metrics.series import Counter
from kvkeep.store import Store
from kvkeep.testing.contract import Open, TierContract, counted, saved
from kvkeep.testing.engine import BLOCK_BYTES, BLOCK_TOKENS, MODEL, Engine, prompt
from kvkeep.tiers.remote.backend import Listed
from kvkeep.tiers.remote.link import Link
from kvkeep.tiers.remote.names import ROOT

_FOLDER = f"{ROOT}/model/namespace/tenant/00"
_CLOCK_SKEW = 3600  # seconds


@contextmanager
def machines(parent: Path, url: str) -> Iterator[Open]:
    """Opens stores that share only the remote at `url`."""
    folders = (parent / f"machine-{number}" for number in itertools.count())
    usual: dict[str, Any] = {"memory": "32MiB", "disk": "64MiB", "remote": url}
    with ExitStack() as stack:

        def machine(**more: Any) -> Store:
            more.setdefault("dir", next(folders))
            return stack.enter_context(Store(**usual | more))

        yield machine


def link_of(store: Store) -> Link:
    remote = store._runtime().remote
    assert remote
    return remote.link


class RemoteContract(TierContract):
    """A subclass gives, in its `url` fixture, the URL of a remote that is empty."""

    @pytest.fixture
    def open_(self, tmp_path: Path, url: str) -> Iterator[Open]:
        with machines(tmp_path, url) as machine:
            yield machine

    def test_notes_are_put_replaced_and_deleted(self, open_: Open) -> None:
        backend, names = link_of(open_()).backend, [f"{_FOLDER}/{n}.post" for n in "abc"]
        backend.put([(names[0], b"old"), (names[1], b"\0\xff")])
        backend.put([(names[0], b"new")])
        assert backend.get(names) == [b"new", b"\0\xff", None]
        backend.delete(names[1:])
        assert backend.get(names) == [b"new", None, None]

    def test_an_entry_is_read_kept_and_listed_until_it_is_deleted(self, open_: Open) -> None:
        backend, entry = link_of(open_()).backend, Listed(f"{_FOLDER}/a.kv", 3 << 20)
        whole = np.random.default_rng(0).integers(256, size=entry.size + 4096, dtype=np.uint8)
        backend.write(entry.name, whole[: entry.size], whole[entry.size :])
        data, trailer = np.zeros(entry.size, np.uint8), np.zeros(4096, np.uint8)
        assert backend.read(entry.name, data, trailer)
        assert np.array_equal(np.concatenate((data, trailer)), whole)
        assert backend.keep([entry]) == [True]
        assert not any(backend.scan(f"{ROOT}/another"))
        listed = [item for page in backend.scan(ROOT) for item in page]
        assert sum(item.size for item in listed) == len(whole)
        if backend.budget:  # trimming goes by these times
            assert all(abs(item.used - time.time()) < _CLOCK_SKEW for item in listed)
        backend.delete([item.name for item in listed])
        assert not backend.read(entry.name, data, trailer)
        assert backend.keep([entry]) == [False]

    def test_nothing_is_uploaded_twice(self, open_: Open) -> None:
        tokens = prompt(1, 250)
        saved(open_(), tokens[: 101 * BLOCK_TOKENS])
        store = open_()
        engine = Engine(store)
        for blocks in range(110, 251, 10):  # without waiting, as a chunked prefill does
            engine.save(tokens[: blocks * BLOCK_TOKENS])
        assert counted(store, Counter.WRITTEN_BYTES, "remote") == 149 * BLOCK_BYTES
        assert Engine(open_()).load(tokens) == 250

    @pytest.mark.parametrize("tiers", [{"disk": 0}, {"memory": 0}, {"memory": 0, "disk": 0}])
    def test_without_a_local_tier(self, open_: Open, tiers: dict[str, int]) -> None:
        tokens = prompt(1, 200)
        saved(open_(**tiers), tokens[:300])
        saved(open_(**tiers), tokens)
        assert Engine(open_(**tiers)).load(tokens) == 200

    @pytest.mark.parametrize("tiers", [{}, {"memory": 0}])
    def test_a_hit_is_promoted(self, open_: Open, tiers: dict[str, int]) -> None:
        tokens, store = prompt(1, 50), open_(**tiers)
        saved(open_(), tokens)
        assert Engine(store).load(tokens) == Engine(store).load([*tokens, 0]) == 50
        assert counted(store, Counter.WRITTEN_BYTES, "disk") == 50 * BLOCK_BYTES
        store.close()
        assert Engine(open_(dir=store.settings.dir, remote="")).load(tokens) == 50

    def test_prefetch_warms_the_memory_tier(self, open_: Open) -> None:
        tokens, store = prompt(1, 50), open_()
        saved(open_(), tokens[:160])
        engine = Engine(store)
        assert engine.cache.prefetch(tokens).result() == 160
        assert engine.load(tokens) == 40
        assert counted(store, Counter.HIT_TOKENS, "memory") == 160
        assert counted(store, Counter.HIT_TOKENS, "remote") == 0

    def test_prefetch_counts_only_what_this_machine_can_hold(self, open_: Open) -> None:
        saved(open_(), prompt(1, 50))
        assert Engine(open_(memory="256KiB", disk=0)).cache.prefetch(prompt(1, 50)).result() <= 64

    def test_a_local_head_goes_on_with_a_remote_tail(self, open_: Open) -> None:
        tokens, store = prompt(1, 250), open_()
        saved(open_(dir=store.settings.dir, remote=""), tokens[: 77 * BLOCK_TOKENS])
        saved(open_(), tokens)
        assert Engine(store).lookup(tokens) == Engine(store).load(tokens) == 250
        assert counted(store, Counter.HIT_TOKENS, "remote") == 173 * BLOCK_TOKENS
        assert counted(store, Counter.READ_BYTES, "remote") == 173 * BLOCK_BYTES

    def test_an_evicted_entry_shortens_the_hit_until_the_next_save(self, open_: Open) -> None:
        tokens, writer = prompt(1, 60), open_()
        backend = link_of(writer).backend

        def entries_after(blocks: int) -> set[str]:
            saved(writer, tokens[: blocks * BLOCK_TOKENS])
            return {i.name for page in backend.scan(ROOT) for i in page if ".kv" in i.name}

        first, second, _ = map(entries_after, (20, 30, 60))
        backend.delete([max(second - first)])  # on Redis, one value of the entry's several
        store = open_()
        assert Engine(store).load(tokens) == Engine(store).lookup(tokens) == 20
        saved(open_(), tokens)
        assert Engine(open_()).load(tokens) == 60

    def test_a_long_lookup_takes_few_round_trips_and_a_miss_one(self, open_: Open) -> None:
        blocks, writer, reader = torch.zeros(2048, 64, dtype=torch.uint8), open_(), open_()
        tokens, link = list(range(32768)), link_of(reader)
        for length in [*range(2048, 32000, 2048), *range(32000, 32769, 256)]:
            writer.bind([blocks], MODEL).save(tokens[:length], range(2048)).result()
        writer.flush()
        cache = reader.bind([blocks], MODEL)
        assert cache.lookup(tokens[::-1]) == 0
        assert link.round_trips == 1
        assert cache.lookup(tokens) == 32768
        assert link.round_trips - 1 <= (1 if link.backend.batch > 1 else 4)
