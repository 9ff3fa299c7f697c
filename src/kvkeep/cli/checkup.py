"""What `kvkeep doctor` looks at."""

import errno
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.specifiers import SpecifierSet

from kvkeep import machine
from kvkeep.cli import speeds
from kvkeep.faults import Faults
from kvkeep.inspection import snapshot_of
from kvkeep.metrics.recorder import Recorder
from kvkeep.settings import Settings
from kvkeep.tiers.memory import arena
from kvkeep.tiers.memory import tier as memory
from kvkeep.tiers.memory.region import CHUNK, Region
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.remote.link import Link
from kvkeep.units import format_size

ENGINES = {"transformers": ">=5.19,<5.28", "vllm": ">=0.32,<0.37", "sglang": ">=0.5.23,<0.6"}

_TRIAL_BYTES = 64 << 20
_LITTLE_ROOM = 1 << 30
_SLOW = {"memory": 1 << 30, "disk": 200 << 20}  # bytes a second
_MOVE = "set KVKEEP_DIR to a folder on a local SSD"
_SPEED_REMEDIES = {
    "memory": "give the engine's container more CPU, or stop other work",
    "disk": _MOVE,
}


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]
    """An error is a tier that does not work."""
    detail: str
    remedy: str | None = None


def checkup(settings: Settings) -> Iterator[Finding]:
    if settings.disable:
        yield Finding("settings", "warning", "kvkeep is turned off", "unset KVKEEP_DISABLE")
    yield from _engines()
    # The store's folder may be a mount point, so its parent could be another disk.
    nearest = next(path for path in (settings.dir, *settings.dir.parents) if os.path.exists(path))
    try:
        with tempfile.TemporaryDirectory(prefix="kvkeep-doctor-", dir=nearest) as trial:
            budgets = snapshot_of(settings.dir).budgets
            yield Finding("folder", "ok", f"{settings.dir} is writable")
            yield from _memory(settings.memory, budgets.get("memory"), Path(trial))
            yield from _disk(settings, nearest, Path(trial))
    except OSError as error:
        detail = f"cannot use {settings.dir}: {error.strerror or error}"
        yield Finding("folder", "error", detail, "set KVKEEP_DIR to a folder that you can write to")
    if settings.remote:
        yield _remote(settings.remote)


def _judged(check: str, is_fine: bool, detail: str, remedy: str) -> Finding:
    return Finding(check, "ok", detail) if is_fine else Finding(check, "warning", detail, remedy)


def _engines() -> Iterator[Finding]:
    for engine, supported in ENGINES.items():
        builds = (
            d for name in (engine, f"{engine}-cpu") for d in metadata.distributions(name=name)
        )
        if build := next(builds, None):
            is_fine = SpecifierSet(supported).contains(build.version, prereleases=True)
            detail = f"{build.version} (supported: {supported})"
            yield _judged(engine, is_fine, detail, f"pip install '{build.name}{supported}'")
        else:
            yield Finding(engine, "ok", "not installed")


def _memory(asked: int | None, in_use: int | None, trial: Path) -> Iterator[Finding]:
    if asked == 0:
        yield Finding("shared memory", "ok", "the memory tier is turned off")
        return
    try:
        free = shutil.disk_usage(arena.ROOT).free
        wanted = memory.wanted_size(asked)
        size = in_use or min(wanted, memory.available_size())
        is_enough = size + CHUNK > wanted
        detail = f"{format_size(free)} free in {arena.ROOT}; the tier gets {format_size(size)}"
        detail += "" if is_enough else f", not {format_size(wanted)}"
        yield _judged("shared memory", is_enough, detail, memory.REMEDY)
        if sys.platform == "linux":
            yield _huge_pages()
        trial_bytes = min(_TRIAL_BYTES, free // 8)
        yield _speed("memory", Settings(trial, memory=2 * trial_bytes, disk=0), trial_bytes)
    except OSError as error:
        yield Finding("memory tier", "error", str(error), memory.REMEDY)


def _huge_pages() -> Finding:
    with tempfile.TemporaryFile(dir=arena.ROOT) as file:
        file.truncate(Region.file_size(CHUNK))
        region = Region(CHUNK, os.dup(file.fileno()))
        region.view(0, CHUNK)
        has_them = bool(re.search(r"ShmemPmdMapped: +[1-9]", Path("/proc/self/smaps").read_text()))
    detail = "in use" if has_them else "not available, which slows reads from disk"
    remedy = "use Linux 6.1 or later, with transparent_hugepage/shmem_enabled not set to deny"
    return _judged("huge pages", has_them, detail, remedy)


def _disk(settings: Settings, nearest: Path, trial: Path) -> Iterator[Finding]:
    if settings.disk == 0:
        yield Finding("file system", "ok", "the disk tier is turned off")
        return
    kind = machine.file_system(nearest)
    flaw = ", which is in memory" if kind in ("tmpfs", "ramfs") else ""
    flaw += ", on the network" if machine.is_network_folder(nearest) else ""
    yield _judged("file system", not flaw, kind + flaw, _MOVE)

    folder = Folder(trial)
    try:
        folder.create()
        direct = _has_direct_io(trial)
        detail = "available" if direct else "not available, so KV also fills the page cache"
        yield _judged("direct I/O", direct, detail, f"{_MOVE}, with ext4 or XFS")

        room = folder.room()
        reach = room + snapshot_of(settings.dir).used(tier="disk")
        detail = f"{format_size(room)} beyond the reserve"
        detail += f", for a budget of {format_size(settings.disk)}" if settings.disk else ""
        remedy = "free some space, lower KVKEEP_DISK, or set KVKEEP_DIR to a larger disk"
        yield _judged("free space", reach >= (settings.disk or _LITTLE_ROOM), detail, remedy)

        trial_bytes = min(_TRIAL_BYTES, room // 4)
        yield _speed("disk", Settings(trial, memory=0, disk=2 * trial_bytes), trial_bytes)
    except OSError as error:
        yield Finding("disk tier", "error", str(error), f"free some space, or {_MOVE}")


def _remote(url: str) -> Finding:
    try:
        with closing(Link(url, Faults(Recorder()))) as link:
            if link.up:
                return Finding("remote", "ok", f"{link.address} answers")
    except ValueError as error:
        detail = str(error).removeprefix("remote: ")
        remedy = "" if "pip install" in detail else "correct KVKEEP_REMOTE, or its credentials"
        return Finding("remote", "error", detail, remedy)
    remedy = "start its server, or check the address and the network"
    return Finding("remote", "error", f"{link.address} does not answer", remedy)


def _has_direct_io(folder: Path) -> bool:
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        os.close(os.open(folder / "direct", os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _speed(tier: str, settings: Settings, size: int) -> Finding:
    if size < speeds.BLOCK_BYTES:
        raise OSError("it is full")
    save, load = speeds.measure(settings, size // speeds.BLOCK_BYTES)
    detail = f"saves {format_size(round(save))}/s, loads {format_size(round(load))}/s"
    return _judged(f"{tier} speed", load >= _SLOW[tier], detail, _SPEED_REMEDIES[tier])
