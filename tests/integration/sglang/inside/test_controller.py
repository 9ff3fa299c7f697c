"""Under SGLang's bare controller, which has the model path "dummy" and no scheduler."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvkeep.engines.sglang.launch import EXTRA_CONFIG
from kvkeep.engines.sglang.settings import open_store
from kvkeep.identity.chain import Chain
from tests.integration.sglang.inside import parts

PAGE_BYTES = 2048  # of one token in `parts.rig`


@pytest.mark.parametrize("prefix_keys", [True, False])
@pytest.mark.parametrize("start", [0, 77, 200])
def test_a_read_from_any_page_hits_after_detach_and_attach(prefix_keys, start):
    extra = {"hicache_storage_pass_prefix_keys": prefix_keys}
    rig, keys = parts.rig(300, **extra), parts.keys(300)
    written = rig.host.kv_buffer.clone()
    assert rig.set(keys)
    rig.detach()
    rig.attach("dynamic", EXTRA_CONFIG | extra)
    rig.host.kv_buffer.zero_()
    assert rig.exists(keys[start:]) == rig.get(keys, start) == 300 - start
    assert rig.host.kv_buffer[:, start:300].equal(written[:, start:300])
    assert not rig.host.kv_buffer[:, :start].any()


@pytest.mark.parametrize("prefix_keys", [True, False])
def test_a_prompt_longer_than_the_budget_keeps_its_head(prefix_keys):
    extra = {"hicache_storage_pass_prefix_keys": prefix_keys}
    rig, keys = parts.rig(2048, memory=0, disk=1024 * PAGE_BYTES, **extra), parts.keys(2048)
    assert not rig.set(keys)
    assert 512 < rig.exists(keys) < 1024


def test_eviction_takes_the_tail_of_a_chain_that_was_written_in_two_turns():
    rig, keys = parts.rig(700, memory=0, disk=1024 * PAGE_BYTES), parts.keys(700)
    assert rig.set(keys[:300])
    assert rig.set(keys, start=300)
    assert rig.set(parts.keys(500))
    assert 300 < rig.exists(keys) < 700


def test_each_page_of_a_long_prompt_is_handled_a_fixed_number_of_times(monkeypatch):
    rig, keys, handled = parts.rig(4096), parts.keys(4096), []
    keys_of = Chain.keys

    def counted(chain, *arguments):
        handled.append(len(chain))
        return keys_of(chain, *arguments)

    monkeypatch.setattr(Chain, "keys", counted)
    assert rig.set(keys)
    assert rig.get(keys, start=1000) == 3096
    assert sum(handled) == 2 * 4096


def test_lookups_reads_writes_and_clears_may_overlap():
    pool = parts.mha()
    storage = parts.backend(pool)

    def round_trips(thread):
        source, target = (parts.slots(pool, range(n, n + 3)) for n in (thread * 6, thread * 6 + 3))
        restored = 0
        for turn in range(30):
            keys = parts.keys(3)
            pool.kv_buffer[:, source] = thread * 30 + turn
            storage.batch_set_v1(keys, source)
            if thread == 0 and turn % 10 == 0:
                storage.clear()
            found, read = storage.batch_exists(keys), sum(storage.batch_get_v1(keys, target))
            assert read <= found
            assert (pool.kv_buffer[:, target[: read * 4]] == thread * 30 + turn).all()
            restored += read
        return restored

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(round_trips, range(3)))


def test_clear_leaves_other_models_alone():
    pool, keys = parts.mha(), parts.keys(2)
    mine, other = (parts.backend(pool, model_name=name) for name in ("mine", "other"))
    for storage in (mine, other):
        assert all(storage.batch_set_v1(keys, parts.slots(pool, range(2))))
    mine.clear()
    assert (mine.batch_exists(keys), other.batch_exists(keys)) == (0, 2)


def test_statistics_report_each_transfer_once():
    rig, keys = parts.rig(130), parts.keys(130)
    assert rig.backend.get_stats() is None
    rig.set(keys)
    rig.get(keys[:5])
    rig.get(parts.keys(5))
    stats = rig.backend.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([128, 2], [5])
    assert min(stats.backup_bandwidth + stats.prefetch_bandwidth) > 0
    assert rig.backend.get_stats() is None


def settings(**extra):
    with open_store(extra) as store:
        return store.settings


def test_the_folder_is_the_one_most_specifically_named(tmp_path, monkeypatch):
    assert str(settings().dir) == os.environ["KVKEEP_DIR"]
    named = {"file_storage_path": str(tmp_path / "flag")}
    assert settings(**named).dir.name == "flag"
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path / "variable"))
    assert settings(**named).dir.name == "variable"
    assert settings(**named, dir=str(tmp_path / "own")).dir.name == "own"


@pytest.mark.parametrize(("size", "budget"), [("2Gi", 2 << 30), ("3G", 3 * 10**9), ("0", None)])
def test_the_file_back_ends_size_limit_is_the_disk_budget(size, budget):
    assert settings(max_size=size).disk == budget


def test_a_number_that_may_lack_its_unit_is_refused():
    assert settings(disk=2_000_000, ttl=0, wait=1).disk == 2_000_000
    with pytest.raises(ValueError, match="disk: '8000' has no unit"):
        settings(disk=8000)
    with pytest.raises(ValueError, match="ttl: '7' is not clear as an age"):
        settings(ttl=7)


def test_the_memory_tier_is_small_unless_asked_for(monkeypatch):
    monkeypatch.delenv("KVKEEP_MEMORY")
    assert 0 < settings().memory <= 1 << 30
    monkeypatch.setenv("KVKEEP_MEMORY", "0")
    assert settings().memory == 0
    assert settings(memory="1MiB").memory == 1 << 20
    with pytest.raises(ValueError, match="memory: 'lots' is not a usable size"):
        settings(memory="lots")
