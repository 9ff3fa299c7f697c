"""Transformers.

SmolLM2-135M-Instruct in bf16, which a CPU without instructions for it computes slowly. Times are to
the first token of `generate`. The document has 4,096 tokens and the question 16, and each is asked
in a new process. "By hand" restores the KV from a safetensors file that is in the page cache.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.generation import BaseStreamer

import kvkeep
from benchmarks.profiles import Figure, median, profiled
from benchmarks.report import Cell, progress, sized

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT_TOKENS, QUESTION_TOKENS = sized(4096, 64), 16
WARM_ROUNDS = sized(5, 1)
# By the prompt's length. A miss adds a fixed time, so short prompts are the harder case.
MISS_ROUNDS = sized({64: 8, 256: 6, 1024: 3}, {32: 1})


class FirstToken(BaseStreamer):
    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def tokens(length: int, seed: int) -> torch.Tensor:
    return torch.randint(100, 40_000, (1, length), generator=torch.Generator().manual_seed(seed))


def prompt(question: int) -> torch.Tensor:
    return torch.cat([tokens(DOCUMENT_TOKENS, 0), tokens(QUESTION_TOKENS, 1 + question)], dim=1)


def first_token(model, ids: torch.Tensor, **options) -> float:
    """Milliseconds."""
    streamer, started = FirstToken(), []

    def generate() -> None:
        started.append(time.perf_counter())
        model.generate(ids, max_new_tokens=1, do_sample=False, streamer=streamer, **options)

    profile = profiled(generate)
    return Figure((streamer.times[1] - started[0]) * 1e3, profile)


def load_model():
    """Run once, so that no contestant pays for paging the weights in."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    first_token(model, tokens(8, 0))
    return model


def store_document(folder: Path) -> float:
    """Returns the cold time to the first token."""
    model, streamer = load_model(), FirstToken()
    with kvkeep.Store(dir=folder / "store") as store, kvkeep.attach(model, store):
        options = {"max_new_tokens": 1, "return_dict_in_generate": True, "streamer": streamer}
        ids, started = prompt(0), time.perf_counter()
        output = model.generate(ids, **options)
    tensors = {
        f"{index}.{name}": getattr(layer, name)[:, :, :DOCUMENT_TOKENS].contiguous()
        for index, layer in enumerate(output.past_key_values.layers)
        for name in ("keys", "values")
    }
    save_file(tensors, folder / "prefix.safetensors")
    return (streamer.times[1] - started) * 1e3


def with_kvkeep(folder: Path, question: int) -> tuple[float, float]:
    """The first token, and `attach`. The store is open nowhere else, so this reads the disk."""
    model, ids = load_model(), prompt(question)
    started = time.perf_counter()
    with kvkeep.Store(dir=folder / "store") as store, kvkeep.attach(model, store) as handle:
        attaching = (time.perf_counter() - started) * 1e3
        elapsed = first_token(model, ids)
    assert handle.last.cached_tokens == DOCUMENT_TOKENS, handle.last
    return elapsed, attaching


def by_hand(folder: Path, question: int) -> float:
    model, ids = load_model(), prompt(question)
    started = time.perf_counter()
    tensors, cache = load_file(folder / "prefix.safetensors"), DynamicCache(config=model.config)
    for index in range(len(cache.layers)):
        cache.update(tensors[f"{index}.keys"], tensors[f"{index}.values"], index)
    return (time.perf_counter() - started) * 1e3 + first_token(model, ids, past_key_values=cache)


def misses(folder: Path, length: int, rounds: int) -> list[tuple[float, float]]:
    """Pairs of times with and without kvkeep, which take turns to go first."""
    model = load_model()
    ours = load_model()
    pairs = []
    with kvkeep.Store(dir=folder / "store") as store, kvkeep.attach(ours, store) as handle:
        for turn in range(rounds):
            ids, times = tokens(length, 1000 * length + turn), {}
            for contestant in (ours, model)[:: -1 if turn % 2 else 1]:
                times[contestant] = first_token(contestant, ids)
                store.flush()
            assert handle.last.prompt_tokens == length and not handle.last.cached_tokens
            pairs.append((times[ours], times[model]))
    return pairs


def run() -> list[Cell]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "kvkeep.engines.transformers"])
    with (
        tempfile.TemporaryDirectory(prefix="kvkeep-bench-") as name,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):

        def in_new_process(task, *args):
            progress(f"transformers: {task.__name__} {' '.join(map(str, args))}")
            return pool.submit(task, Path(name), *args).result()

        cold = in_new_process(store_document)
        rounds = [
            (*in_new_process(with_kvkeep, question), in_new_process(by_hand, question))
            for question in range(1, WARM_ROUNDS + 1)
        ]
        missed = {size: in_new_process(misses, size, count) for size, count in MISS_ROUNDS.items()}

    warm, attaching, hand = map(median, zip(*rounds, strict=True))
    others = {"by hand": hand}, {}, "Within 15%, and 20× sooner than cold"
    met, beside = warm <= min(1.15 * hand, cold / 20), {"cold": cold}
    return [
        Cell(
            "The document from disk", "ms", warm, *others, met, beside=beside, less_is_better=True
        ),
        *(miss_cell(length, pairs) for length, pairs in missed.items()),
        Cell(
            "Opening the store and `attach`, once a process", "ms", attaching, less_is_better=True
        ),
    ]


def miss_cell(length: int, pairs: list[tuple[Figure, Figure]]) -> Cell:
    ours, theirs = map(median, zip(*pairs, strict=True))
    return Cell(
        f"Nothing stored, {length:,} tokens",
        "ms",
        ours,
        limits={"without kvkeep": theirs},
        goal="≤ 3% later",
        met=ours <= 1.03 * theirs,
        profile=f"{ours.profile}. Without kvkeep: {theirs.profile}",
        less_is_better=True,
    )
