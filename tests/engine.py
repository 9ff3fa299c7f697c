"""The stand-in for an engine, the files that it leaves, and other processes that run it."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

from kvkeep import Model
from kvkeep.testing.engine import (  # noqa: F401
    BLOCK_BYTES,
    BLOCK_TOKENS,
    MODEL,
    UNTOUCHED,
    Engine,
    kv_of,
    prompt,
)


def entry_files(folder):
    """From the head of a chain to its tail, if one process wrote them."""
    return sorted(Path(folder).rglob("*.kv"), key=lambda path: path.name)


def stored_bytes(folder):
    paths = (path for path in Path(folder).rglob("*") if path.suffix in (".kv", ".tmp"))
    return sum(path.stat().st_size for path in paths)


def start(code, *args):
    """Runs `code` in a new process, which reads its input and prints to pipes."""
    preamble = "import os, sys, kvkeep, torch\nfrom tests.engine import *\n"
    return subprocess.Popen(
        [sys.executable, "-c", preamble + textwrap.dedent(code), *map(str, args)],
        cwd=Path(__file__).parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def run(code, *args):
    with start(code, *args) as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()


def save_three_ways(store, tokens):
    """An hour ago, for a tenant, and for another model. The result loads each, as an engine."""
    own, other = Engine(store), Engine(store, model=Model("other", "w"))
    with mock.patch.object(time, "time_ns", lambda now=time.time_ns: now() - 3600 * 10**9):
        own.save(tokens)
    own.save(tokens, "tenant")
    other.save(tokens)
    store.flush()
    return lambda: [own.load(tokens), own.load(tokens, "tenant"), other.load(tokens)]
