"""Compression

The KV is SmolLM2-135M's for a page of English, computed in bf16; the other types are rounded from a
run in fp32. The codec's speed is that of one core. Then the bf16 KV goes to Valkey and comes back
to another store, with each value of `compress`: through a proxy that limits the rate, and over
loopback. kvkeep's figure is the default's, once it has made its choice.
"""

import random
import tempfile
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks import servers
from benchmarks.contest import medians
from benchmarks.envs import ROOT
from benchmarks.profiles import Figure, profiled, seconds
from benchmarks.report import Cell, sized
from kvkeep import Model, Store
from kvkeep.tiers.entry import ENTRY_BYTES, PAGE
from kvkeep.tiers.format import codec

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK_TOKENS, _COMPUTED_TOKENS = 16, 384  # enough for an entry
_ROUNDED = {"fp16": torch.float16, "fp8 e4m3": torch.float8_e4m3fn, "fp8 e5m2": torch.float8_e5m2}
_LEAST_RATIO, _NEAR = 1.4, 0.9
_THROTTLED = 2e9 / 8  # bytes a second
_ROUNDS = 3


def run() -> list[Cell]:
    kv, exact = _kv(torch.bfloat16), _kv(torch.float32)
    cells = _codec("bf16", kv)
    for name, dtype in _ROUNDED.items():
        cells += _codec(name, exact.to(dtype))
    with servers.valkey() as server:
        [port] = server.ports
        with servers.delayed(port, 0, _THROTTLED) as throttled:
            cells += _link("2 Gbit/s", server, throttled, kv)
        return cells + _link("Loopback", server, port, kv)


@torch.no_grad()
def _kv(dtype: torch.dtype) -> torch.Tensor:
    """By block, then by layer's K or V."""
    text = (ROOT / "LICENSE").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(_MODEL)(" ".join(text.split()), return_tensors="pt")
    model = AutoModel.from_pretrained(_MODEL, dtype=dtype)
    cache = model(tokens.input_ids[:, :_COMPUTED_TOKENS], use_cache=True).past_key_values
    kv = torch.cat([half for layer in cache.layers for half in (layer.keys, layer.values)])
    return torch.stack(kv.split(_BLOCK_TOKENS, dim=2))


def _codec(name: str, kv: torch.Tensor) -> list[Cell]:
    data = kv.view(torch.uint8).numpy().reshape(-1)[:ENTRY_BYTES]
    stored, restored = codec.compress(data, PAGE).copy(), np.zeros_like(data)
    calls = {
        "Compress": partial(codec.compress, data, PAGE),
        "Decompress": partial(codec.decompress, stored, restored),
    }
    ratio = Cell(name, "×", len(data) / len(stored), column="Ratio")
    if name == "bf16":
        ratio.goal, ratio.met = f"≥ {_LEAST_RATIO}", ratio.kvkeep >= _LEAST_RATIO
    speeds = [
        Cell(name, "GB/s", len(data) / 1e9 / min(map(seconds, [call] * 5)), column=what)
        for what, call in calls.items()
    ]
    if not np.array_equal(data, restored):
        raise AssertionError("the restored bytes are not the compressed ones")
    return [ratio, *speeds]


def _link(name: str, server: servers.Server, port: int, kv: torch.Tensor) -> list[Cell]:
    # The prompt repeats its blocks, too far apart for the codec to notice.
    table = list(range(len(kv))) * sized(16, 2)
    expected = kv[table]
    target, url = torch.zeros_like(expected), f"redis://{servers.HOST}:{port}?timeout=20s"

    def rate(move) -> Figure:
        profile = profiled(move)
        return Figure(target.nbytes / 1e9 / profile.wall, profile)

    def contender(compress: str):
        writer, reader = (
            stack.enter_context(Store(folder, 3 * target.nbytes // 2, 0, url, compress=compress))
            for folder in [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2)]
        )
        saving = writer.bind(kv.unbind(1), Model(_MODEL, "none"), _BLOCK_TOKENS)
        loading = reader.bind(target.unbind(1), Model(_MODEL, "none"), _BLOCK_TOKENS)

        def turn() -> dict[str, float]:
            server.flush()
            target.zero_()
            tokens = random.choices(range(49_000), k=len(table) * _BLOCK_TOKENS)
            save = rate(lambda: (saving.save(tokens, table).result(), writer.flush()))
            load = rate(lambda: loading.load(tokens, range(len(table))).result())
            if not torch.equal(target, expected):
                raise AssertionError("the loaded bytes are not the saved ones")
            return {"save": save, "load": load}

        return turn

    with ExitStack() as stack:
        results = medians({mode: contender(mode) for mode in ("auto", "always", "never")}, _ROUNDS)
    cells = []
    for measure, figures in results.items():
        default, goal = figures.pop("auto"), f"≥ {_NEAR:.0%} of the better"
        met = default >= _NEAR * max(figures.values())
        cells.append(
            Cell(f"{name}, {measure}", "GB/s", default, beside=figures, goal=goal, met=met)
        )
    return cells
