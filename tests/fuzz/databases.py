"""The ledger, the journal and the history, with bytes changed that SQLite may not notice."""

import functools
import gc
import logging
import shutil
import struct
from pathlib import Path

import numpy as np
import torch

import kvkeep
from kvkeep.cli.figures import figures
from kvkeep.inspection import Inspection
from tests.engine import Engine, prompt
from tests.fuzz.target import target

_CHANGE = struct.Struct("<BHB")  # which file, which of its bytes that are not zero, and to what
_PROMPTS = [prompt(seed, 2) for seed in range(3)]
_SETTINGS = {"memory": 0, "disk": "1MiB"}


@target(
    "tiers.records.database",
    "tiers.records.journal",
    "tiers.disk.check",
    seeds=[_CHANGE.pack(file, 40_000 + 997 * file, 1) * 2 for file in range(3)],
    quick_runs=10,
)
def databases(changes):
    """Requests are answered, and rightly. After `check --fix`, the store is whole again."""
    folder = Path("store")
    shutil.rmtree(folder, ignore_errors=True)
    paths = sorted(shutil.copytree(_sound_store(), folder).rglob("*.db"))
    for file, at, value in _CHANGE.iter_unpack(changes[: len(changes) // 4 * 4]):
        path = paths[file % len(paths)]
        data = np.fromfile(path, np.uint8)
        used = np.flatnonzero(data)
        data[used[at % len(used)]] = value
        data.tofile(path)

    gc.collect()  # or closed stores would pile up to libFuzzer's limit on memory
    _serve(folder)
    with Inspection(folder) as inspection:
        inspection.check(fix=True, advance=int)
        assert not inspection.check(fix=False, advance=int).problems
        figures(folder, inspection.snapshot())
        inspection.requests(10)
    assert _serve(folder) == [2] * len(_PROMPTS)


@functools.cache
def _sound_store():
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for _ in range(6):  # enough requests for the policy to learn from
        _serve(Path("sound"))
    gc.freeze()
    return Path("sound")


def _serve(folder):
    with kvkeep.Store(folder, **_SETTINGS) as store:
        engine = Engine(store, blocks=4)
        for tokens in _PROMPTS:
            engine.load(tokens)
            engine.save(tokens)
        store.flush()
        return list(map(engine.load, _PROMPTS))
