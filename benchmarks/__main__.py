"""Runs the named benchmarks, or all that need no GPU, and redraws docs/performance.md.

Files go under TMPDIR: keep it on a disk.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

from benchmarks import page, report, results
from benchmarks.envs import PRIVATE
from benchmarks.tables import tables


def main() -> None:
    names = list(page.benchmarks())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--smoke", action="store_true", help="use tiny sizes, and record nothing")
    parser.add_argument("--redraw", action="store_true", help="measure nothing")
    options = parser.parse_args()
    chosen = options.names or [name for name in names if not name.startswith(page.NEEDS_A_GPU)]
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(names)}")
    if options.redraw:
        return _redraw()

    # The defaults are what is measured, whatever this user has set.
    for variable in [name for name in os.environ if name.startswith("KVKEEP_")]:
        del os.environ[variable]
    os.environ.update(PRIVATE, KVKEEP_CONFIG=os.devnull)
    os.environ[report.SMOKE] = "1" if options.smoke else ""

    slower, failed = [], []
    for name in chosen:
        if (result := _measure(name)) is None:
            failed.append(name)
        elif not options.smoke:
            if last := results.read(name):
                slower += [f"{name}: {line}" for line in results.regressions(last, result)]
            results.write(name, result)
            _redraw()
    if slower:
        print("\nWorse than the page's last figure:", *slower, sep="\n  ")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


def _measure(name: str) -> results.Result | None:
    """In a new process, so that no benchmark inherits another's memory or threads."""
    began = time.monotonic()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        outcome = process.submit(results.measure, name)
    if error := outcome.exception():
        traceback.print_exception(error)
        return None
    result = outcome.result()
    print(
        f"\n## {name}, in {time.monotonic() - began:.0f} s",
        tables(result.cells),
        sep="\n\n",
        flush=True,
    )
    return result


def _redraw() -> None:
    for path, text in page.draw().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
