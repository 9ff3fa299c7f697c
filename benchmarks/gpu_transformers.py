"""Transformers on a GPU.

`make gpu-check` measures this too. The model has Llama-3-8B's shape and random weights in bf16.
Times are to the first token, for a stored document and 16 new tokens. The limit is the same call
with the document's KV already on the GPU, plus one plain copy of that KV from pinned memory.
The store's memory is already backed, and it has `wait=True`, so that it loads even from a disk
that is slower than the prefill.
"""

import copy
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import kvkeep
from benchmarks.cases import LLAMA
from benchmarks.gpu_rivals import Link, device
from benchmarks.profiles import median
from benchmarks.report import Cell, progress, sized
from benchmarks.transformers_ttft import QUESTION_TOKENS, first_token, tokens
from benchmarks.workload import Workload, drop_page_cache

_LENGTHS, _ROUNDS = sized((8192, 32_768), (64,)), sized(3, 1)
_CONFIG = LlamaConfig(
    vocab_size=sized(128_256, 40_000),
    hidden_size=sized(4096, 64),
    intermediate_size=sized(14_336, 64),
    num_hidden_layers=LLAMA.layers,
    num_attention_heads=32,
    num_key_value_heads=LLAMA.heads,
    head_dim=LLAMA.width // 2,
    max_position_embeddings=131_072,
)


def run() -> list[Cell]:
    with torch.device(device()):
        model = AutoModelForCausalLM.from_config(_CONFIG, dtype=torch.bfloat16).eval()
    first_token(model, tokens(64, 0).to(model.device))
    link = median(Link(Workload(device=device())).round_trip()["load"] for _ in range(3))
    return [cell for length in _LENGTHS for cell in _cells(model, length, link)]


def _cells(model: torch.nn.Module, length: int, link: float) -> list[Cell]:
    progress(f"Transformers on a GPU: {length:,} tokens")
    document, size = tokens(length, length), length * LLAMA.token_bytes
    first, *prompts = (
        torch.cat([document, tokens(QUESTION_TOKENS, seed)], dim=1).to(model.device)
        for seed in range(1 + 2 * _ROUNDS)
    )
    kept = DynamicCache(config=model.config)
    cold = first_token(model, first, past_key_values=kept)
    kept.crop(-QUESTION_TOKENS)
    at_hand = median(first_token(model, p, past_key_values=copy.deepcopy(kept)) for p in prompts)
    del kept

    with (
        tempfile.TemporaryDirectory() as folder,
        kvkeep.Store(folder, memory=2 * size, disk=4 * size, wait=True) as store,
        kvkeep.Store(folder, memory=2 * size, disk=0) as memory_alone,
        kvkeep.attach(model, store) as handle,
    ):

        def warm(*, from_disk: bool) -> float:
            store.flush()
            if from_disk:
                memory_alone.clear()
                drop_page_cache(Path(folder))
            ms = first_token(model, prompts.pop())
            if handle.last.cached_tokens != length:
                raise AssertionError(f"of {length} tokens: {handle.last}")
            return ms

        store.prepare(2 * size)
        first_token(model, first)
        memory, disk = (median(warm(from_disk=d) for _ in range(_ROUNDS)) for d in (False, True))
    limit = {"KV at hand, and a copy": at_hand + size / link / 1e6}
    rest = {"beside": {"cold": cold}, "less_is_better": True}
    return [
        Cell.against(f"{length:,} tokens from memory", "ms", memory, {}, limit, **rest),
        Cell(f"{length:,} tokens from disk", "ms", disk, **rest),
    ]
