"""Whatever this release does, short of `clear`, a later one's entries stay as they are."""

import os
import shutil

import pytest

import kvkeep
from kvkeep.inspection import Inspection
from kvkeep.tiers.format import files
from kvkeep.tiers.records.folder import Folder
from tests.engine import Engine, entry_files, prompt

PROMPT = prompt(1, 16)
SMALL = {"memory": 0, "disk": "1MiB", "policy": "lru"}


def rewrite(path, offset, length):
    """Changes the trailer at `offset`, and may make the data shorter."""
    data = path.read_bytes()
    body = bytearray(data[-files.TRAILER_BYTES : -8])
    body[offset] += 1
    path.write_bytes(data[: -files.TRAILER_BYTES][:length] + body + files.checksum(bytes(body)))


def contents(folder):
    return {path: path.read_bytes() for path in entry_files(folder)}


def load(folder):
    with kvkeep.Store(folder, **SMALL) as store:
        assert Engine(store).load(PROMPT) == 0
        assert Engine(store).save(PROMPT) == Engine(store).load(PROMPT) == 16


def rebuild(folder):
    next(folder.rglob("ledger.db")).unlink()
    load(folder)


def check(folder):
    with Inspection(folder) as inspection:
        found = inspection.check(fix=True, advance=int)
    assert (found.problems, found.entries, found.unverified) == (0, 0, len(entry_files(folder)))


def evict(folder):
    with kvkeep.Store(folder, **SMALL) as store:
        assert [Engine(store).save(prompt(seed, 48)) for seed in (2, 3)] == [48, 48]


def shrink(folder):
    kvkeep.Store(folder, memory=0, disk=8192).close()


@pytest.mark.parametrize(("offset", "length"), [(6, None), (11, 4096)], ids=["version", "flag"])
@pytest.mark.parametrize("action", [load, rebuild, check, evict, shrink])
def test_on_disk(folder, action, offset, length):
    with kvkeep.Store(folder, **SMALL) as store:
        Engine(store).save(PROMPT)
    for path in entry_files(folder):
        rewrite(path, offset, length)
    before = contents(folder)
    action(folder)
    assert before and before.items() <= contents(folder).items()


@pytest.fixture
def retired(folder):
    """A later release's file, among the spares: where it belongs, its id, and the folder."""
    with kvkeep.Store(folder, **SMALL) as store:
        Engine(store).save(prompt(1, 1))
    [path], own = entry_files(folder), Folder(folder)
    rewrite(path, 6, None)
    own.retire(id_ := int(path.stem, 16))
    return path, id_, own


def test_a_file_that_comes_back_while_it_is_retired_again_stays(folder, retired, monkeypatch):
    (path, id_, own), rename = retired, os.rename

    def just_before_another_puts_it_back(source, target):
        try:
            rename(source, target)
        finally:
            monkeypatch.setattr(os, "rename", rename)
            own.recycle()

    monkeypatch.setattr(os, "rename", just_before_another_puts_it_back)
    own.retire(id_)
    assert entry_files(folder) == [path]


def test_a_spare_that_is_away_while_it_is_looked_at_stays(folder, retired, monkeypatch):
    (path, id_, own), read_entry = retired, files.read_entry

    def while_others_put_it_back_and_retire_it(spare):
        os.rename(spare, path)
        try:
            return read_entry(spare)
        finally:
            own.retire(id_)

    with monkeypatch.context() as patch:
        patch.setattr(files, "read_entry", while_others_put_it_back_and_retire_it)
        own.recycle()
    own.recycle()
    assert entry_files(folder) == [path]


def test_on_a_remote(folder, tmp_path):
    remote = tmp_path / "remote"
    with kvkeep.Store(folder, disk=0, remote=f"file://{remote}") as store:
        Engine(store).save(PROMPT)
    later = shutil.copytree(remote / "kvkeep-v1", remote / "kvkeep-v2")
    for path in entry_files(remote):
        rewrite(path, 6, None)
    everything, its_own = contents(remote), contents(later)

    with kvkeep.Store(folder, disk=0, remote=f"file://{remote}") as store:
        assert Engine(store).load(PROMPT) == 0
    assert contents(remote) == everything
    with kvkeep.Store(folder, disk=0, remote=f"file://{remote}?budget=100KiB") as store:
        Engine(store).save(prompt(2, 16))
        store.clear()
    assert its_own and contents(remote) == its_own
