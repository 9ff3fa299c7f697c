from types import SimpleNamespace

from kvkeep import machine


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("1048576\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (machine.memory_bytes(), machine.cores()) == (1048576, 1)
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.memory_bytes() > 1048576


def test_the_innermost_mount_decides_what_is_a_network_folder(tmp_path, monkeypatch):
    kinds = {"/": "ext4", str(tmp_path): "nfs4", str(tmp_path / "local"): "xfs"}
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(machine.psutil, "disk_partitions", lambda **_: mounts)
    assert machine.is_network_folder(tmp_path / "home")
    assert not machine.is_network_folder(tmp_path / "local/cache")
