"""What this machine, or the container on it, gives the process."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "afpfs", "webdav", "fuse", "macfuse"),
    *("lustre", "gpfs", "ceph", "beegfs", "weka", "panfs", "pvfs", "gfs2", "ocfs2"),
    *("9p", "virtiofs", "vboxsf", "prl_fs"),  # a virtual machine's view of its host's folders
)


def memory_bytes() -> int:
    limits = [
        *_cgroup_numbers("", "memory.max"),
        *_cgroup_numbers("", "memory.high"),
        *_cgroup_numbers("memory", "memory.limit_in_bytes"),
    ]
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    limits = [
        *_cgroup_numbers("", "cpu.max"),
        *_cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    quotas = [math.ceil(quota / period) for quota, period in limits if quota > 0]
    return min([len(allowed) or os.cpu_count() or 1, *quotas])


def file_system(folder: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return str(innermost.fstype) if innermost else "unknown"


def is_network_folder(folder: Path) -> bool:
    return file_system(folder).startswith(_NETWORK_FILE_SYSTEMS)


def _cgroup_numbers(controller: str, *names: str) -> list[list[int]]:
    """What this process's control group, and each above it, sets in the files `names`.

    Version 1 has a tree for each `controller`. Version 2 has one, whose name is empty.
    """
    own, limits = _own_group(controller), []
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # no such file, or "max"
            texts = ((_CGROUP / controller / group / name).read_text() for name in names)
            limits.append([int(word) for text in texts for word in text.split()])
    return limits


def _own_group(controller: str) -> Path:
    with suppress(OSError):
        for line in os.fsdecode(_OWN_GROUPS.read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(group.lstrip("/"))
    return Path()
