"""What a benchmark returns, and how it is shown."""

import platform
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kvkeep import machine
from kvkeep.settings import format_size


@dataclass(frozen=True)
class Row:
    """One measure. All its figures are in `unit`, and come from the same run."""

    what: str
    unit: str
    kvkeep: float
    peers: Mapping[str, float] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)
    """What the hardware allows, or the floor that no cache can beat."""
    goal: str = ""
    met: bool | None = None
    """None where there is no goal."""


def progress(text: str) -> None:
    """Says what is being measured, apart from the results."""
    print(text, file=sys.stderr, flush=True)


def table(rows: Sequence[Row]) -> str:
    """Markdown that also reads well in a terminal."""
    lines = [("Measure", "kvkeep", "Peers", "Limit", "Goal", "Met"), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def hardware() -> str:
    scratch = Path(tempfile.gettempdir()).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if scratch.is_relative_to(m.mountpoint)]
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint))
    return (
        f"{_processor()}, {machine.cores()} cores, {format_size(machine.memory_bytes())} memory; "
        f"files in {scratch} ({mount.fstype} on {mount.device}); "
        f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return named[1] if named else platform.machine()


def _cells(row: Row) -> tuple[str, ...]:
    verdict = "" if row.met is None else "yes" if row.met else "NO"
    figures = (_figure(row.kvkeep), _named(row.peers), _named(row.limits))
    return (f"{row.what}, {row.unit}", *figures, row.goal, verdict)


def _named(figures: Mapping[str, float]) -> str:
    return "; ".join(f"{name}: {_figure(value)}" for name, value in figures.items())


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
