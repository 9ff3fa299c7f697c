import hashlib
import json
import os
import shutil
import time

import pytest

from kvkeep.identity import checkpoint
from kvkeep.identity.checkpoint import checkpoint_digest


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def digest_of(tmp_path):
    def digest_of(source, revision=None, **options):
        return checkpoint_digest(source, revision, tmp_path / "store", **options)

    return digest_of


@pytest.fixture
def reads(monkeypatch):
    """The files that were hashed. Even new ones are remembered."""
    names, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(checkpoint, "_CLOCK_TICK", -1)
    monkeypatch.setattr(
        hashlib,
        "file_digest",
        lambda file, kind: names.append(file.name) or file_digest(file, kind),
    )
    return names


def test_a_copy_has_the_same_digest_whatever_else_lies_there(folder, digest_of, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    (copy / "tokenizer_config.json").write_text("{}")
    shutil.copytree(folder, copy / "checkpoint-500")
    assert digest_of(copy) == digest_of(folder) is not None


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "adapter_config.json"])
def test_weights_and_settings_count(folder, digest_of, name):
    before = digest_of(folder)
    (folder / name).write_text("other")
    assert digest_of(folder) not in (before, None)


def test_a_file_is_read_once(folder, digest_of, reads):
    assert digest_of(folder) == digest_of(folder)
    assert len(reads) == 2


def test_new_bytes_under_the_old_size_and_time_are_seen(folder, digest_of, reads):
    weights = folder / "model.safetensors"
    before, status = digest_of(folder), weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:
        weights.write_bytes(b"WEIGHTS")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest_of(folder) != before


def test_a_file_that_was_just_written_is_not_remembered(folder, digest_of, tmp_path):
    assert digest_of(folder)
    assert not list((tmp_path / "store").rglob("*"))


def test_a_damaged_memo_is_ignored(folder, digest_of, reads, tmp_path):
    before = digest_of(folder)
    for memo in (tmp_path / "store/checkpoints").iterdir():
        memo.write_bytes(b"\xff" * 64)
    assert digest_of(folder) == before


def test_files_written_after_the_engine_read_them_identify_nothing(folder, digest_of):
    assert digest_of(folder, unchanged_since=time.time() + 60)
    assert digest_of(folder, unchanged_since=time.time() - 60) is None


def moment():
    """A time that the file system's coarse clock tells apart from all before and after it."""
    time.sleep(0.02)
    now = time.time()
    time.sleep(0.02)
    return now


def test_a_swapped_link_or_folder_identifies_nothing(folder, digest_of, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    loaded_at = moment()
    (folder / "log.txt").write_text("harmless")
    assert digest_of(folder, unchanged_since=loaded_at)
    (tmp_path / "link").symlink_to(other)
    assert digest_of(tmp_path / "link", unchanged_since=loaded_at) is None
    shutil.rmtree(folder)
    assert digest_of(other.rename(folder), unchanged_since=loaded_at) is None


def test_shards_that_an_index_names_in_other_folders_count(folder, digest_of):
    (folder / "parts").mkdir()
    index = {"weight_map": {"w": "parts/1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "parts/1.safetensors").write_text("one")
    before = digest_of(folder)
    (folder / "parts/1.safetensors").write_text("two")
    assert digest_of(folder) != before


def test_a_file_stands_for_its_shards_and_not_its_neighbours(folder, digest_of):
    first, second = (folder / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    first.write_text("first")
    second.write_text("second")
    before = digest_of(first)
    (folder / "model.safetensors").write_text("other")
    assert digest_of(first) == before
    second.write_text("other")
    assert digest_of(first) != before


def test_a_hub_snapshot_is_known_by_its_names(folder, digest_of, reads, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repo, commit = tmp_path / "hub/models--org--model", "c" * 40
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (repo / part).mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    for file in folder.iterdir():
        blob = shutil.copy(file, repo / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (repo / "snapshots" / commit / file.name).symlink_to(blob)

    from_hub = digest_of("org/model", unchanged_since=0)
    assert not reads
    assert from_hub == digest_of("org/model", commit) == digest_of(folder)
    assert digest_of("org/model", "other-branch") is None

    (repo / "snapshots" / ("b" * 40)).mkdir()  # which the branch may have named at the time
    assert digest_of("org/model", unchanged_since=0) is None
    assert digest_of("org/model", commit, unchanged_since=0) == from_hub


@pytest.mark.parametrize("source", ["org/never-downloaded", "/no/such/folder", "s3://bucket/model"])
def test_what_is_not_here_has_no_digest(digest_of, source):
    assert digest_of(source) is None


def test_a_folder_without_weights_has_no_digest(folder, digest_of):
    (folder / "model.safetensors").unlink()
    assert digest_of(folder) is None
