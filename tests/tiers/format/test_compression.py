from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import kvkeep
from kvkeep.inspection import Inspection
from kvkeep.metrics.series import Counter
from kvkeep.testing.contract import KEY, counted
from kvkeep.tiers.entry import PAGE
from kvkeep.tiers.format import compression, files, throughput
from kvkeep.tiers.format.compression import Compression, Trial
from kvkeep.tiers.format.throughput import Throughput
from tests.engine import MODEL, entry_files, stored_bytes

MIB = 1 << 20
KV = torch.randn(16, MIB // 2, generator=torch.Generator().manual_seed(0)).bfloat16()
BLOCKS = KV.view(64, -1)[:, : 64 << 10]  # 128 KiB each
TOKENS = list(range(16))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(throughput, "time", clock)
    return clock


def test_transfers_that_overlap_share_the_time_and_a_stall_counts_for_nothing(clock):
    link = Throughput()
    for seconds in (4, 4, 400):
        assert (link.seconds_a_byte is None) == (seconds == 4)
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(link.timing(MIB))
            clock.now += seconds
        clock.now += 1000
    for _ in range(64):
        with link.timing(PAGE):
            clock.now += 1
    assert link.seconds_a_byte == 1 / MIB


class TestChoice:
    """Two cores save 0.6 GB a second by compressing, and 1.2 by decompressing."""

    @pytest.fixture(autouse=True)
    def _codec(self, monkeypatch, clock):
        monkeypatch.setattr(compression.machine, "cores", lambda: 2)
        monkeypatch.setattr(Trial, "on", lambda _: Trial(0.3e9, 0.6e9))
        monkeypatch.setattr(compression, "share_of_a_core", lambda _: self.share)
        self.clock, self.share = clock, 1

    def choices(self, chooser, direction, speeds):
        data, chosen = KV[0, : MIB // 4].view(torch.uint8).numpy(), []
        for speed in speeds:
            with direction.timing(MIB):
                self.clock.now += MIB / 1e9 / speed
            chosen.append(chooser.shrink(data, PAGE) is not data)
        return chosen

    def test_it_follows_the_link_without_flapping(self):
        chooser = Compression("remote", None)
        speeds = [0.7, 1.1] * 32 + [0.5] * 64 + [0.7, 1.1] * 32 + [1.5] * 64 + [0.7, 1.1] * 32
        chosen = self.choices(chooser, chooser.writes, speeds)
        assert chosen[63::64] == [False, True, True, False, False]
        assert sum(map(bool.__ne__, chosen, chosen[1:])) == 2

    def test_it_leaves_busy_cores_alone(self):
        chooser, self.share = Compression("remote", None), 0.2
        assert not any(self.choices(chooser, chooser.writes, [0.3] * 16))

    def test_it_does_not_speed_saves_at_the_cost_of_loads(self):
        chooser = Compression("disk", None)
        assert self.choices(chooser, chooser.writes, [0.3] * 16)[-1]
        assert not self.choices(chooser, chooser.reads, [3] * 8)[-1]

    @pytest.mark.parametrize(("setting", "speed"), [(True, 100), (False, 0.01)])
    def test_a_setting_overrules_measurement(self, setting, speed):
        chooser = Compression("disk", setting)
        assert set(self.choices(chooser, chooser.writes, [speed] * 16)) == {setting}


@pytest.fixture(params=["disk", "remote"])
def tier(request):
    return request.param


@pytest.fixture
def open_(tier, folder, tmp_path):
    """Either way, the entries lie in `folder`."""
    where = {"dir": folder, "disk": "256MiB"}  # which takes entries of 2 MiB
    if tier == "remote":
        where = {"dir": tmp_path / "local", "disk": 0, "remote": f"{folder.as_uri()}?timeout=20s"}
    return lambda **more: kvkeep.Store(memory=0, **where | more)


def save(store, tokens=TOKENS, blocks=BLOCKS):
    kept = store.bind([blocks], MODEL, 1).save(tokens, range(len(tokens))).result()
    store.flush()
    return kept


def load(store, tokens=TOKENS, blocks=BLOCKS):
    target = torch.zeros_like(blocks)
    hit = store.bind([target], MODEL, 1).load(tokens, range(len(tokens))).result()
    assert torch.equal(target[:hit], blocks[:hit])
    return hit


def test_a_slow_device_is_noticed(open_, folder, monkeypatch):
    def slowly():
        clock.now += 10
        return clock.now

    clock = SimpleNamespace(now=0, perf_counter=slowly)
    monkeypatch.setattr(throughput, "time", clock)
    monkeypatch.setattr(compression, "share_of_a_core", lambda _: 1)
    with open_() as store:
        for seed in range(1, 15):
            save(store, [seed] * 8)
        assert load(store, [1] * 8) == load(store, [14] * 8) == 8
    assert [path.stat().st_size < MIB for path in entry_files(folder)].count(True) == 2


@pytest.mark.parametrize("key", [None, KEY])
def test_damage_is_a_miss_and_a_save_repairs_it(open_, folder, key):
    with open_(key=key, compress="always") as store:
        for offset in (0, 5, 300_000, 1_300_000):
            save(store)
            assert load(store) == 16
            path = max(entry_files(folder), key=lambda path: path.stat().st_mtime_ns)
            content = bytearray(path.read_bytes())
            content[offset] ^= 0x80
            path.write_bytes(content)
            assert load(store) < 16
            save(store)
            assert load(store) == 16
            store.clear()


def test_an_encrypted_entry_has_one_of_a_few_sizes(open_, folder):
    with open_(key=KEY, compress="always") as store:
        save(store)
    size = stored_bytes(folder) - files.TRAILER_BYTES
    assert size < 0.75 * 2 * MIB
    assert size % (2 * MIB // 32) == 0


def test_compressed_bytes_are_what_is_counted(open_, folder, tier):
    with open_(compress="always") as store:
        save(store)
        written = counted(store, Counter.WRITTEN_BYTES, tier)
    assert written == stored_bytes(folder) - files.TRAILER_BYTES < 2 * MIB / 1.4


@pytest.mark.parametrize("bound", ["disk", "write_limit"])
def test_the_budget_and_the_write_limit_hold_more(folder, bound):
    def held(compress):
        settings = {"disk": "64MiB", bound: "5MiB", "policy": "lru", "compress": compress}
        with kvkeep.Store(folder / compress, 0, **settings) as store:
            for seed in range(12):  # 6 MiB
                save(store, [seed] * 4)
            return sum(load(store, [seed] * 4) == 4 for seed in range(12))

    assert held("always") == 12 > held("never")


def test_eviction_returns_what_was_charged(folder):
    with kvkeep.Store(folder, 0, "4MiB", policy="lru", compress="always") as store:
        for seed in range(16):
            save(store, [seed] * 4)
    assert 3 * MIB < stored_bytes(folder) <= 4 * MIB


def test_a_lost_ledger_is_rebuilt_with_the_compressed_sizes(folder):
    with kvkeep.Store(folder, 0, "256MiB", compress="always") as store:
        save(store)
    size = stored_bytes(folder) - files.TRAILER_BYTES
    for _ in range(2):
        with Inspection(folder) as inspection:
            inspection.check(fix=True, advance=int)
            assert inspection.check(fix=False, advance=int).problems == 0
        with kvkeep.Store(folder, 0, "256MiB") as store:
            assert load(store) == 16
            assert [used for *_, used in store._runtime().disk.usage()] == [size]
        for path in folder.rglob("ledger.db*"):
            path.unlink()


def test_a_wrong_setting_names_the_right_ones():
    with pytest.raises(ValueError, match=r"^compress: .*auto, always or never"):
        kvkeep.Store(compress="zstd")
