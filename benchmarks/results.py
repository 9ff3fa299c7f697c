"""The last result of each benchmark, from which the page and its chart are drawn."""

import importlib
import json
import platform
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.report import Cell, number
from kvkeep import machine
from kvkeep.units import format_size

FOLDER = Path(__file__).parent / "results"
_NOISE = 0.85


@dataclass
class Result:
    hardware: str
    cells: list[Cell]


def measure(name: str) -> Result:
    cells = importlib.import_module(f"benchmarks.{name}").run()
    return Result(_hardware(), cells)


def read(name: str) -> Result | None:
    path = FOLDER / f"{name}.jsonl"
    if not path.exists():
        return None
    hardware, *cells = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return Result(hardware, [Cell(**fields) for fields in cells])


def write(name: str, result: Result) -> None:
    """A line a cell, with only the fields that it sets, so that a diff is readable."""
    cells = (
        {key: value for key, value in vars(cell).items() if value not in ("", {}, None)}
        for cell in result.cells
    )
    lines = [json.dumps(item, ensure_ascii=False) + "\n" for item in (result.hardware, *cells)]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def regressions(last: Result, now: Result) -> list[str]:
    """Cells that fell by over 15%, unless the limit or peer did too: machines drift."""
    before, found = {(cell.name, cell.unit): cell for cell in last.cells}, []
    for cell in now.cells:
        old = before.get((cell.name, cell.unit))
        if old is None or min(old.kvkeep, cell.kvkeep) <= 0:
            continue
        change = cell.lead_over(old.kvkeep)
        then, since = (c.limit or c.best_peer for c in (old, cell))
        if then and since:
            change = max(change, cell.lead_over(since) / old.lead_over(then))
        if change < _NOISE:
            found.append(f"{cell.name}: {number(old.kvkeep)} → {number(cell.kvkeep)} {cell.unit}")
    return found


def _hardware() -> str:
    files = machine.file_system(Path(tempfile.gettempdir()).resolve())
    kernel = ".".join(platform.release().split(".")[:2])
    torch = sys.modules.get("torch")
    gpu = f"{torch.cuda.get_device_name()}, " if torch and torch.cuda.is_initialized() else ""
    return (
        f"{gpu}{_processor()}, {machine.cores()} cores, {format_size(machine.memory_bytes())}, "
        f"{files}, {platform.system()} {kernel}, Python {platform.python_version()}"
    )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return named[1] if named else platform.machine()
