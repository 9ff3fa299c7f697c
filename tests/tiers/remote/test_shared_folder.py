import errno
import os
import threading

import numpy as np
import pytest
import torch

from benchmarks.servers import wait_for
from kvkeep.cache.background import uploads
from kvkeep.cache.job import Blocks
from kvkeep.identity.chain import Chain
from kvkeep.inspection import Inspection
from kvkeep.layout.groups import Kind
from kvkeep.layout.pages import Pages
from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import Counter
from kvkeep.testing import RemoteContract
from kvkeep.testing.contract import counted, saved
from kvkeep.tiers.remote import shared_folder
from kvkeep.tiers.remote.backend import RefusedError
from kvkeep.tiers.remote.shared_folder import SharedFolder
from kvkeep.transfer.choice import mover_for
from tests.engine import BLOCK_BYTES, MODEL, Engine, entry_files, prompt
from tests.tiers.remote.machines import link_of, warnings


class TestSharedFolder(RemoteContract):
    pass


@pytest.fixture
def hang(monkeypatch):
    """Makes methods of the back end block, as on a hung mount, until the event is set."""
    over = threading.Event()

    def hang_(*names):
        for name in names:
            method = getattr(SharedFolder, name)
            monkeypatch.setattr(SharedFolder, name, lambda *a, m=method: over.wait() and m(*a))
        return over

    yield hang_
    over.set()


@pytest.mark.parametrize("call", ["get", "read"])
def test_any_error_of_a_back_end_is_a_miss(open_, monkeypatch, caplog, call):
    def fail(*_):
        raise RuntimeError("the password is hunter2")

    saved(open_(), tokens := prompt(1, 20))
    store = open_()
    with monkeypatch.context() as broken:
        for name in (call, "connect"):
            broken.setattr(SharedFolder, name, fail)
        assert Engine(store).load(tokens) == 0
    assert "raised RuntimeError" in caplog.text and "hunter2" not in caplog.text
    wait_for(lambda: Engine(store).load(tokens) == 20)


@pytest.mark.parametrize("call", ["get", "read"])
def test_a_hung_remote_is_a_miss_and_is_used_again(open_, shared, hang, caplog, call):
    tokens = prompt(1, 20)
    saved(open_(), tokens)
    store = open_(remote=f"{shared.as_uri()}?timeout=300ms")
    engine, over = Engine(store), hang(call, "connect")
    assert engine.load(tokens) == 0
    assert engine.save(prompt(2, 5)) == engine.load(prompt(2, 9)) == 5
    assert store.flush() == 1
    assert counted(store, Counter.MISSES, Reason.TOO_SLOW) == 2  # neither load got an answer
    assert counted(store, Counter.FAULTS, "serving without the remote") == 1
    assert len(warnings(caplog)) == 1
    over.set()
    wait_for(lambda: link_of(store).up)
    assert engine.load(tokens) == 20


def test_a_slow_remote_holds_back_nothing_and_its_queue_is_bounded(open_, hang, monkeypatch):
    monkeypatch.setattr(uploads, "_LONGEST_QUEUE", 3)
    store, over = open_(), hang("write")
    engine = Engine(store)
    assert [engine.save(prompt(seed, 5)) for seed in range(7)] == [5] * 7
    wait_for(lambda: len(entry_files(store.settings.dir)) == 7)
    over.set()
    assert store.flush() == 4
    assert [Engine(open_()).lookup(prompt(seed, 5)) for seed in range(7)] == [5] * 3 + [0] * 4


def test_bytes_that_left_memory_during_their_upload_are_never_offered(open_, hang):
    store, over = open_(memory="1MiB", disk=0), hang("write")
    engine = Engine(store)
    for seed in range(3):
        engine.save(prompt(seed, 60))
    over.set()
    assert store.flush() == 2
    assert [Engine(open_()).load(prompt(seed, 60)) == 60 for seed in range(3)] == [0, 0, 1]


def test_a_longer_prompt_waits_for_the_signposts_of_its_head(open_, shared, hang):
    store, over = open_(), hang("put")
    engine = Engine(store)
    engine.save(prompt(1, 5))
    wait_for(lambda: entry_files(shared))
    engine.save(prompt(1, 9))
    wait_for(lambda: len(entry_files(store.settings.dir)) == 2)
    over.set()
    assert counted(store, Counter.WRITTEN_BYTES, "remote") == 9 * BLOCK_BYTES


def test_an_upload_without_its_signposts_counts_as_dropped(open_, monkeypatch):
    def refuse(*_):
        raise RefusedError("full")

    monkeypatch.setattr(SharedFolder, "put", refuse)
    assert Engine(store := open_()).save(prompt(1, 5)) == 5
    assert store.flush() == 1


def test_a_full_remote_is_still_read(open_, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    saved(open_(), prompt(1, 5))
    store = open_()
    monkeypatch.setattr("kvkeep.tiers.remote.shared_folder.Path.with_suffix", lambda p, _: p)
    monkeypatch.setattr("kvkeep.tiers.remote.shared_folder.partial", lambda *_, **__: full)
    assert Engine(store).save(prompt(2, 5)) == 5
    assert store.flush() == 1
    assert Engine(store).load(prompt(1, 5)) == 5
    assert any("No space left" in warning for warning in warnings(caplog))


@pytest.mark.parametrize(("pattern", "hit"), [("*.kv", 2), ("*.post", 0)])
def test_damage_shortens_the_hit_and_a_save_repairs_it(open_, shared, pattern, hit):
    tokens, store = prompt(1, 5), open_()
    saved(open_(), tokens)
    for path in shared.rglob(pattern):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    assert Engine(store).load(tokens) == hit
    saved(store, tokens)
    assert Engine(open_()).load(tokens) == 5


def test_the_budget_takes_the_oldest_and_only_its_own_files(open_, shared):
    url = f"{shared.as_uri()}?budget=2MiB"
    store = open_(remote=url)
    (shared / "kvkeep-v1").mkdir()
    (notes := shared / "kvkeep-v1/notes.txt").write_text("mine")
    for seed in range(12):
        saved(store, prompt(seed, 20))
    assert sum(path.stat().st_size for path in shared.rglob("*.*")) <= 2 << 20
    assert [Engine(open_()).load(prompt(seed, 20)) for seed in (0, 11)] == [0, 20]
    store.clear()
    assert list(shared.rglob("*")) == [notes.parent, notes]


def test_the_command_clears_a_model_that_this_machine_never_ran(open_, url, monkeypatch):
    saved(open_(), prompt(1, 5))
    monkeypatch.setenv("KVKEEP_REMOTE", url)
    with Inspection() as inspection:
        assert inspection.clear(MODEL.name)["remote"] > 0
    assert Engine(open_()).lookup(prompt(1, 5)) == 0


def test_files_are_shared_as_the_folder_is(open_, shared):
    saved(open_(), prompt(1, 5))
    assert all(path.stat().st_mode & 0o077 == 0 for path in [shared, *shared.rglob("*")])


def test_a_lone_snapshot_is_found(open_):
    pages = [Pages([torch.zeros(300, 64, dtype=torch.uint8)]) for _ in range(2)]
    layout = [pages[0].group(Kind.full(), 1), pages[1].group(Kind.state(), 1)]
    chain, snapshot = Chain.from_tokens(range(1000), 1), np.full(300, -1)
    snapshot[199] = 0
    writer = open_()
    blocks = list(map(Blocks, map(mover_for, pages), (range(300), snapshot)))
    assert writer.open(MODEL, layout).save(chain.head(300), blocks).result() == 200
    writer.flush()
    assert open_().open(MODEL, layout).lookup(chain) == 200


def test_a_remote_that_comes_up_only_to_refuse_says_why(open_, monkeypatch, caplog):
    answers = [ConnectionError("not up yet"), *[RefusedError("wrong password")] * 2]

    def connect(_):
        if answers:
            raise answers.pop(0)

    monkeypatch.setattr(SharedFolder, "connect", connect)
    link = link_of(open_())
    wait_for(lambda: link.up)
    causes = [warning.rpartition(": ")[2] for warning in warnings(caplog)]
    assert causes == ["not up yet", "wrong password"]


def test_a_sweep_may_remove_a_folder_that_is_about_to_be_written(open_, monkeypatch, caplog):
    swept = []

    def open_after_a_sweep(path, *args, **kwargs):
        if path.endswith(".tmp") and not swept:
            swept.append(os.rmdir(os.path.dirname(path)))
        return open(path, *args, **kwargs)

    monkeypatch.setattr(shared_folder, "open", open_after_a_sweep, raising=False)
    saved(open_(), prompt(1, 1))
    assert swept
    assert Engine(open_()).load(prompt(1, 1)) == 1
    assert not warnings(caplog)
