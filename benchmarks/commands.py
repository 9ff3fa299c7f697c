"""Commands.

From start to exit, on a store that holds the headline prompt on disk. `generate` answers a question
about the Apache licence's first sections with SmolLM2-135M-Instruct, each time in a new process.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.bound import Bound
from benchmarks.envs import ROOT
from benchmarks.profiles import median, seconds
from benchmarks.report import Cell, sized
from benchmarks.transformers_ttft import MODEL
from benchmarks.workload import Workload
from kvkeep import Store

_ROUNDS = sized(5, 1)
_DOCUMENT = sized(5000, 300)  # characters


def run() -> list[Cell]:
    with tempfile.TemporaryDirectory() as folder:
        kvkeep = partial(_kvkeep, Path(folder, "store"))
        with Store(Path(folder, "store")) as store:
            Bound(store, Workload()).save()
        cells = []
        for command in ("--version", "stats", "ls", "check"):
            ms = median(seconds(partial(kvkeep, command)) * 1e3 for _ in range(_ROUNDS))
            cells.append(Cell(f"`kvkeep {command}`", "ms", ms, less_is_better=True))

        document = Path(folder, "document")
        document.write_text((ROOT / "LICENSE").read_text()[:_DOCUMENT])
        options = ("--model", MODEL, "--prompt-file", document, "--max-new-tokens", 1, "--json")
        cold, warm = (json.loads(kvkeep("generate", *options, q)) for q in ("Who?", "Why?"))
    if cold["cached_tokens"] or not warm["cached_tokens"]:
        raise AssertionError(f"only the second answer should reuse KV: {cold}, {warm}")
    what = f"`kvkeep generate`, first token after {warm['prompt_tokens']:,}"
    beside = {"cold": cold["ttft_s"] * 1e3}
    return [*cells, Cell(what, "ms", warm["ttft_s"] * 1e3, beside=beside, less_is_better=True)]


def _kvkeep(store: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "kvkeep", *map(str, arguments)]
    variables = os.environ | {"KVKEEP_DIR": str(store)}
    return subprocess.check_output(command, env=variables, text=True)
