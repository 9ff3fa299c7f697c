"""A stand-in for an engine: paged memory whose KV is a function of the prompt."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import kvkeep

MODEL = kvkeep.Model("org/model", "weights")
BLOCK_TOKENS = 4
BLOCK_BYTES = 16384
UNTOUCHED = 0xAB


def prompt(seed, blocks):
    return [seed * 100_000 + token for token in range(blocks * BLOCK_TOKENS)]


class Engine:
    """Two layers of 8 KiB a block."""

    def __init__(self, store, blocks=256, model=MODEL, kinds=None):
        self.memory = torch.zeros(2, blocks, BLOCK_BYTES // 2, dtype=torch.uint8)
        self.cache = store.bind(list(self.memory), model, BLOCK_TOKENS, kinds=kinds)

    def lookup(self, tokens, salt=None):
        return self.cache.lookup(tokens, salt) // BLOCK_TOKENS

    def save(self, tokens, salt=None):
        """Returns the blocks kept."""
        kv = kv_of(tokens)
        self.memory[:, : kv.shape[1]] = kv
        return self.cache.save(tokens, range(kv.shape[1]), salt).result() // BLOCK_TOKENS

    def load(self, tokens, salt=None):
        """Returns the blocks restored, having checked every byte of the engine's memory."""
        kv = kv_of(tokens)
        table = list(reversed(range(self.memory.shape[1])))[: kv.shape[1]]
        self.memory.fill_(UNTOUCHED)
        hit = self.cache.load(tokens, table, salt).result() // BLOCK_TOKENS
        assert torch.equal(self.memory[:, table[:hit]], kv[:, :hit])
        past = self.memory[:, table[hit:]]
        assert ((past == 0).all(-1) | (past == UNTOUCHED).all(-1)).all()
        assert (self.memory[:, : -len(table)] == UNTOUCHED).all()
        return hit


def kv_of(tokens):
    ends = range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS)
    seeds = (abs(hash(tuple(tokens[:end]))) for end in ends)
    raw = bytearray().join(np.random.default_rng(seed).bytes(BLOCK_BYTES) for seed in seeds)
    return torch.frombuffer(raw, dtype=torch.uint8).view(len(ends), 2, -1).transpose(0, 1)


def entry_files(folder):
    """From the head of a chain to its tail, if one process wrote them."""
    return sorted(Path(folder).rglob("*.kv"), key=lambda path: path.name)


def stored_bytes(folder):
    paths = (path for path in Path(folder).rglob("*") if path.suffix in (".kv", ".tmp"))
    return sum(path.stat().st_size for path in paths)


def start(code, *args):
    """Runs `code` in a new process, which reads its input and prints to pipes."""
    preamble = "import os, sys, kvkeep\nfrom tests.engine import *\n"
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
