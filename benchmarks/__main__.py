"""Runs the named benchmarks, or all that need no GPU. Files go under TMPDIR: keep it on a disk."""

import argparse
import importlib
import os
from pathlib import Path

from benchmarks import report
from benchmarks.envs import PRIVATE


def available() -> list[str]:
    """Found in the source, because a peer's script imports what only its environment has."""
    modules = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return [path.stem for path in modules if "\ndef run() ->" in path.read_text(encoding="utf-8")]


def main() -> None:
    names = available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    chosen = parser.parse_args().names or [name for name in names if name != "gpu"]
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(names)}")

    # The defaults are what is measured, whatever this user has set.
    for variable in [name for name in os.environ if name.startswith("KVKEEP_")]:
        del os.environ[variable]
    os.environ.update(PRIVATE, KVKEEP_CONFIG=os.devnull)

    print(report.hardware(), flush=True)
    for name in chosen:
        rows = importlib.import_module(f"benchmarks.{name}").run()
        print(f"\n## {name}\n\n{report.table(rows)}", flush=True)


if __name__ == "__main__":
    main()
