from types import SimpleNamespace

from kvkeep import machine


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("1048576\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert (machine.memory_bytes(), machine.cores()) == (1048576, 1)
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.memory_bytes() > 1048576


def test_version_1_has_a_tree_for_each_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    for name, text in {
        "own": "4:memory:/slurm/job:7/step\n2:cpu,cpuacct:/pod\n0::/\n",
        "memory/slurm/job:7/memory.limit_in_bytes": "1048576\n",
        "cpu/cpu.cfs_quota_us": "-1\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "cpu/pod/cpu.cfs_quota_us": "50000\n",
        "cpu/pod/cpu.cfs_period_us": "100000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.memory_bytes(), machine.cores()) == (1048576, 1)


def test_the_innermost_mount_decides_what_is_a_network_folder(tmp_path, monkeypatch):
    kinds = {"/": "ext4", str(tmp_path): "nfs4", str(tmp_path / "local"): "xfs"}
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(machine.psutil, "disk_partitions", lambda **_: mounts)
    assert machine.is_network_folder(tmp_path / "home")
    assert not machine.is_network_folder(tmp_path / "local/cache")
