"""Transformers' memory.

How far a process's peak private memory lies above plain Transformers', for a model with random
weights and 512 MiB of KV. A figure over its goal is measured again with
`MALLOC_MMAP_THRESHOLD_=131072`, which tells fragmentation in glibc's allocator from memory in use.
"""

import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvkeep
from benchmarks.overheads import process_bytes
from benchmarks.report import Cell, number, sized
from benchmarks.transformers_ttft import first_token, tokens

_TOKENS, _MOST_MIB = sized(2048, 64), 256
_CONFIG = LlamaConfig(
    vocab_size=40_000,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=sized(32, 2),
    num_attention_heads=8,
    head_dim=128,
)


def run() -> list[Cell]:
    cells = _above_plain()
    if not all(cell.met for cell in cells):
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072"):
            for cell, again in zip(cells, _above_plain(), strict=True):
                cell.profile = f"{number(again.kvkeep)} MiB with the fixed threshold"
    return cells


def _above_plain() -> list[Cell]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        plain, miss, hit = pool.map(_peak_mib, (None, Path(folder), Path(folder)), (0, 0, _TOKENS))
    peaks = {"Nothing stored": miss, "The prompt from disk": hit}
    return [Cell.at_most(_MOST_MIB, "MiB", what, peak - plain) for what, peak in peaks.items()]


def _peak_mib(folder: Path | None, stored: int) -> float:
    """Sampled, since the kernel's own peak includes the memory tier."""
    torch.manual_seed(0)
    model, samples, over = LlamaForCausalLM(_CONFIG).eval(), [], threading.Event()

    def watch() -> None:
        while not over.wait(0.002):
            samples.append(process_bytes("RssAnon"))

    with ExitStack() as stack:
        stack.callback(over.set)
        threading.Thread(target=watch).start()
        handle = folder and kvkeep.attach(model, stack.enter_context(kvkeep.Store(folder)))
        first_token(model, tokens(_TOKENS + 1, 0))
        if handle and handle.last.cached_tokens != stored:
            raise AssertionError(f"{stored} tokens should have been reused: {handle.last}")
    return max(samples) / 2**20
