"""Draws docs/performance.md and its chart from the benchmarks' docstrings and last results."""

import ast
from collections import Counter
from pathlib import Path

from benchmarks import chart, results
from benchmarks.envs import ROOT
from benchmarks.tables import tables

PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/performance.svg"
NEEDS_A_GPU = "gpu"

_FIRST = (
    "memory",
    "disk",
    "overheads",
    "engine_thread",
    "transformers_ttft",
    "transformers",
    "vllm",
    "sglang",
    "commands",
    "remote_redis",
    "remote_s3",
)
_OPENING = """\
# Performance

![kvkeep beside the best peer](performance.svg)

`make bench` measures all of this and writes this page. `make bench ONLY=NAME` renews one part, and
both name the cells that have become slower. Contenders take turns within one run, and figures are
medians. Settings are the defaults but for budgets, checksums are on, and a save counts only if its
bytes are then loaded and compared.

Unless a table gives another, the goal is twice the best peer, or 85% of the hardware's limit.
A limit is a plain program's speed in the same run, so a contender can pass it. Of {against} cells
with a peer or a limit, {met} meet their goal. Misses are in **bold**, and each has the profile of
its middle round, in ms: the clock's time, each stage's CPU time, and how long the disk was busy.

| Stage | Its threads |
| --- | --- |
| `caller` | Hash the tokens and look them up; in Transformers, also run the model |
| `save`, `load` | Plan the work, and keep the index and the policy |
| `copy` | Copy blocks, and check those that come from a slower tier |
| `prepare` | Back new memory |
| `checksum`, `write-behind`, `write`, `commit` | Seal, admit, write and name files |
| `read`, `send` | Wait for the disk or a remote |
| `other`, `server` | Are not kvkeep's: torch's, a client library's, a remote's |

The machine: {hardware}.
A virtual machine's speed drifts by a third between runs, so only one cell's figures compare."""


def benchmarks() -> dict[str, str]:
    """Each one's docstring, in the page's order. A peer's script cannot be imported here."""
    found = {}
    for path in sorted(Path(__file__).parent.glob("[!_]*.py"), key=_place):
        if "\ndef run() ->" in (source := path.read_text(encoding="utf-8")):
            found[path.stem] = ast.get_docstring(ast.parse(source)) or path.stem
    return found


def draw() -> dict[Path, str]:
    methods = benchmarks()
    measured = {name: result for name in methods if (result := results.read(name))}
    cells = [cell for result in measured.values() for cell in result.cells]
    verdicts = [cell.met for cell in cells if cell.met is not None and (cell.peers or cell.limits)]
    usual = max(machines := Counter(r.hardware for r in measured.values()), key=machines.get)
    parts = [_OPENING.format(met=sum(verdicts), against=len(verdicts), hardware=usual)]
    for name, docstring in methods.items():
        heading, _, method = docstring.partition("\n")
        parts += [f"## {heading.removesuffix('.')} (`{name}`)", method.strip()]
        if result := measured.get(name):
            parts += [f"Measured on: {result.hardware}." * (result.hardware != usual)]
            parts += [tables(result.cells)]
        else:
            parts += ["This has not been measured."]
    headlines = [cell for cell in cells if cell.chart]
    return {PAGE: "\n\n".join(filter(None, parts)) + "\n", CHART: chart.svg(headlines)}


def _place(path: Path) -> tuple[bool, int, str]:
    first = [path.stem.startswith(name) for name in _FIRST]
    return path.stem.startswith(NEEDS_A_GPU), [*first, True].index(True), path.stem
