import gc
import logging
import multiprocessing
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import psutil
import pytest
import torch

import kvkeep
from kvkeep.tiers.memory.arena import arena_of
from tests.engine import Engine, entry_files, prompt, run, start, stored_bytes

PROMPT = prompt(1, 32)


def test_importing_kvkeep_and_opening_a_store_need_no_torch():
    code = "import sys, kvkeep; assert 'numpy' not in sys.modules; kvkeep.Store(); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


def test_saves_are_finished_at_exit_and_found_by_the_next_process(open_store, folder):
    code = """
        engine = Engine(kvkeep.Store(sys.argv[1]))
        engine.memory[:] = kv_of(prompt(1, 256))
        engine.cache.save(prompt(1, 256), range(256))
    """
    run(code, folder)
    assert not arena_of(folder).exists()
    assert Engine(open_store()).load(prompt(1, 256)) == 256


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_uses_the_store_and_leaves_it_whole(open_store):
    store = open_store()
    engine = Engine(store)
    engine.save(prompt(1, 1))

    def child():
        torch.set_num_threads(1)  # torch's own threads do not survive a fork
        assert engine.load(prompt(1, 1)) == engine.save(prompt(2, 1)) == 1

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert engine.load(prompt(2, 1)) == engine.save(prompt(3, 1)) == 1
    assert Engine(open_store(memory=0)).load(prompt(2, 1)) == 1


def churn(store, seed, rounds):
    """Saves and loads prompts that branch from a few heads. Returns the blocks that hit."""
    engine, rng, hits = Engine(store, blocks=48), random.Random(seed), 0
    for _ in range(rounds):
        tokens = prompt(rng.randrange(3), rng.randint(1, 24)) + prompt(rng.randint(5, 8), 16)
        hits += engine.load(tokens)
        engine.save(tokens)
    return hits


def test_threads_and_processes_share_a_small_store_without_a_wrong_byte(open_store, folder):
    code = """
        from tests.test_store import churn
        store = kvkeep.Store(sys.argv[1], "1MiB", "3MiB")
        print(churn(store, 0, 1), flush=True)
        churn(store, int(sys.argv[2]), 10**9)
    """
    store = open_store("1MiB", "3MiB")
    with start(code, folder, 1) as first, start(code, folder, 2) as second:
        try:
            assert first.stdout.readline() and second.stdout.readline()
            with ThreadPoolExecutor() as pool:
                assert all(pool.map(lambda seed: churn(store, seed, 30), range(3)))
            assert first.poll() is second.poll() is None
        finally:
            first.kill()
            second.kill()
    store.close()
    # Nothing that the killed processes had reserved stays lost.
    assert Engine(open_store(0, "3MiB", policy="lru")).save(prompt(9, 256)) >= 170
    assert stored_bytes(folder) <= 3 << 20


def test_closing_leaves_no_thread_descriptor_or_mapping(folder):
    def held():
        gc.collect()
        process = psutil.Process()
        mapped = [m for m in process.memory_maps() if "/kvkeep-" in m.path]
        return threading.active_count(), process.num_fds(), len(mapped)

    before = held()
    with kvkeep.Store(folder) as store:
        engine = Engine(store)
        assert engine.save(PROMPT) == engine.load(PROMPT)
    assert held() == before
    with pytest.raises(ValueError, match="closed"):
        engine.lookup(PROMPT)


def test_one_line_gives_folder_budgets_and_identity(open_store, folder, caplog):
    with caplog.at_level(logging.INFO, "kvkeep"):
        Engine(open_store())
    assert caplog.messages == [
        f"kvkeep: {folder} (memory 16 MiB, disk 64 MiB) for model 'org/model', weights weights"
    ]


def test_disable_turns_everything_off(open_store, folder, monkeypatch):
    monkeypatch.setenv("KVKEEP_DISABLE", "1")
    store = open_store()
    engine = Engine(store)
    assert engine.save(PROMPT) == engine.lookup(PROMPT) == engine.load(PROMPT) == store.flush() == 0
    assert not folder.exists()


def test_clear_removes_only_entries(open_store, folder):
    store = open_store()
    engine = Engine(store)
    engine.save(PROMPT)
    store.flush()
    foreign = [folder / "notes.txt", entry_files(folder)[0].with_name("notes.txt")]
    for path in foreign:
        path.touch()
    store.clear()
    assert engine.lookup(PROMPT) == stored_bytes(folder) == 0
    assert all(path.exists() for path in foreign)


def test_a_folder_with_an_odd_name_works(tmp_path):
    with kvkeep.Store(tmp_path / "a b?c#d%e[模型]", memory=0) as store:
        engine = Engine(store)
        assert engine.save(PROMPT) == engine.load(PROMPT) == 32


def test_a_file_in_place_of_the_folder_is_an_error(folder):
    folder.touch()
    with pytest.raises(ValueError, match="is not a folder"):
        kvkeep.Store(folder)


def test_an_exit_handler_that_runs_after_the_stores_own_does_not_hang():
    code = "import atexit, kvkeep; atexit.register(lambda: print(s.flush())); s = kvkeep.Store()"
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"0\n"


def test_nothing_is_compiled_against_a_version_of_torch():
    package = Path(kvkeep.__file__).parent
    assert not [path for suffix in EXTENSION_SUFFIXES for path in package.rglob(f"*{suffix}")]
    assert not any("cpp_extension" in path.read_text() for path in package.rglob("*.py"))
