"""Fuzzes the named parsers, or all. An input that fails is left in the current folder."""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from types import FunctionType

import atheris

from tests.fuzz import databases, remote, stored, typed  # noqa: F401 - they register their targets
from tests.fuzz.target import TARGETS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, help="for each [default: a few seeded runs]")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run only this input")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}: choose from {', '.join(TARGETS)}")

    for variable in [name for name in os.environ if name.startswith("KVKEEP_")]:
        del os.environ[variable]
    os.environ["KVKEEP_CONFIG"] = os.devnull
    failed = [name for name in options.names or TARGETS if not _passes(name, options)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


def _passes(name, options):
    """In a process of its own, since libFuzzer ends the one that it runs in."""
    print(f"\n## {name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=_fuzz, args=(name, Path(folder), options))
        process.start()
        process.join()
    return process.exitcode == 0


def _fuzz(name, folder, options):
    run, covers, seeds, words, quick_runs = TARGETS[name]
    for found in gc.get_objects():
        if type(found) is FunctionType and found.__globals__.get("__name__", "").startswith(covers):
            atheris.instrument_func(found)

    corpus, dictionary = folder / "corpus", folder / "words"
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    spelled = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in (*words, "9" * 400))
    dictionary.write_text("".join(f'"{word}"\n' for word in spelled))

    flags = [f"-dict={dictionary}", f"-artifact_prefix={Path.cwd()}/{name}-", "-timeout=120"]
    if options.replay:
        flags += [str(options.replay.resolve())]
    elif options.seconds:
        flags += [f"-max_total_time={options.seconds}", str(corpus)]
    else:
        flags += ["-seed=1", f"-runs={quick_runs}", str(corpus)]
    os.chdir(folder)  # targets keep their files here
    atheris.Setup([name, *flags], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
