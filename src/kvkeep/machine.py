"""What this machine, or the container on it, gives the process."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "fuse")


def memory_bytes() -> int:
    limits = [*_cgroup_numbers("memory.max"), *_cgroup_numbers("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    quotas = [math.ceil(quota / period) for quota, period in _cgroup_numbers("cpu.max")]
    return min([len(allowed) or os.cpu_count() or 1, *quotas])


def file_system(folder: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return str(innermost.fstype) if innermost else "unknown"


def is_network_folder(folder: Path) -> bool:
    return file_system(folder).startswith(_NETWORK_FILE_SYSTEMS)


def _cgroup_numbers(name: str) -> list[list[int]]:
    """The limits that this process's control group and those above it set in the file `name`."""
    own = Path()
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip().lstrip("/"))
    limits = []
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append([int(word) for word in (_CGROUP / group / name).read_text().split()])
    return limits
