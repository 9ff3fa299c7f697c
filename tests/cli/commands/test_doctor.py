import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from benchmarks.envs import free_port
from kvkeep import machine
from kvkeep.cli import checkup
from kvkeep.tiers.memory import arena
from tests.engine import Engine, prompt


@pytest.fixture
def doctor(cli, monkeypatch):
    monkeypatch.setattr(checkup, "_TRIAL_BYTES", 4 << 20)

    def run(status=0):
        findings = {finding["check"]: finding for finding in cli("doctor", "--json", status=status)}
        assert all((f["status"] == "ok") == (f["remedy"] is None) for f in findings.values())
        return findings

    return run


def with_free_space(monkeypatch, is_affected, free):
    def usage(path, real=shutil.disk_usage):
        return real(path)._replace(free=free) if is_affected(path) else real(path)

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_it_measures_both_tiers_and_leaves_nothing(doctor, tmp_path, monkeypatch):
    (shared := tmp_path / "shm").mkdir()
    monkeypatch.setattr(arena, "ROOT", shared)
    findings = doctor()
    assert all("loads" in findings[f"{tier} speed"]["detail"] for tier in ("memory", "disk"))
    assert list(tmp_path.rglob("*")) == [shared]


def test_a_store_in_use_is_left_as_it_was(doctor, cli, open_store, folder):
    store = open_store()
    Engine(store).save(prompt(1, 8))
    store.flush()

    def state():
        figures = cli("stats", "--json")
        del figures["write_limit"]  # which refills by the clock
        return figures, list(folder.iterdir())

    before = state()
    doctor()
    assert state() == before


def test_a_containers_small_shared_memory(doctor, monkeypatch):
    with_free_space(monkeypatch, lambda path: path == arena.ROOT, 64 << 20)
    finding = doctor()["shared memory"]
    assert "the tier gets 32 MiB, not" in finding["detail"]
    assert "--shm-size" in finding["remedy"]


def test_a_full_disk(doctor, monkeypatch):
    with_free_space(monkeypatch, lambda path: path != arena.ROOT, 0)
    findings = doctor(status=1)
    assert (findings["free space"]["status"], findings["disk tier"]["status"]) == (
        "warning",
        "error",
    )


def test_a_network_folder_without_direct_io(doctor, monkeypatch):
    def open_(path, flags, *args, real=os.open, **kwargs):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", open_)
    mount = SimpleNamespace(mountpoint="/", fstype="nfs4")
    monkeypatch.setattr(machine.psutil, "disk_partitions", lambda **_: [mount])
    findings = doctor()
    assert findings["file system"]["detail"] == "nfs4, on the network"
    assert findings["direct I/O"]["status"] == "warning"


def test_engines_are_held_against_the_supported_versions(doctor, tmp_path, monkeypatch):
    (info := tmp_path / "site/vllm-0.9.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: vllm\nVersion: 0.9.0\n")
    monkeypatch.syspath_prepend(info.parent)
    findings = doctor()
    assert findings["vllm"]["remedy"].startswith("pip install 'vllm>=")
    assert findings["transformers"]["status"] == "ok"


def test_a_folder_that_cannot_be_used(cli, folder):
    folder.touch()
    assert "Remedy: set KVKEEP_DIR" in cli("doctor", status=1)


@pytest.mark.parametrize(
    ("url", "status", "ending"),
    [
        ("{folder}/shared?timeout=20s", 0, "answers"),
        ("{folder}/no/mount?timeout=20s", 1, "No such file or directory"),
        ("redis://:hunter2@127.0.0.1:{port}", 1, "does not answer"),
    ],
)
def test_the_remote_is_tried(doctor, tmp_path, monkeypatch, url, status, ending):
    monkeypatch.setenv("KVKEEP_REMOTE", url.format(folder=tmp_path.as_uri(), port=free_port()))
    detail = doctor(status)["remote"]["detail"]
    assert detail.endswith(ending)
    assert "hunter2" not in detail
