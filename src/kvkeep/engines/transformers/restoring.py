"""Fills a call's empty cache with the longest prefix that every row has in the store."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from kvkeep.cache.cache import Cache
from kvkeep.cache.job import batched
from kvkeep.engines.outcome import tokens_moved
from kvkeep.engines.transformers.layers import Layers, Place, Tensors
from kvkeep.engines.transformers.prompts import BLOCK_TOKENS, Prompts
from kvkeep.identity.chain import Chain

# A slab is freed only when decoding has replaced all its tensors, so this is memory held twice.
_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64  # as torch aligns its own tensors


def restore(
    kept: Cache,
    groups: Sequence[Layers],
    prompts: Prompts,
    cache: Any,
    room: int,
    confirm: Callable[[], bool],
) -> int | None:
    """Returns the columns restored. The forward pass will fill the cache up to `room` columns.

    `confirm` is asked while a hit loads. If it declines, the result is None and the cache empty.
    """
    chains = [prompts.chain(row, tokens) for row, tokens in enumerate(prompts.tokens)]
    columns = prompts.columns - 1  # the last token is computed, for its logits
    if any(layers.recurrent for layers in groups):
        columns -= columns % BLOCK_TOKENS

    while columns > min(prompts.pads):
        # Rows are padded differently, so a common column may lie inside a block: load it whole.
        heads = {
            row: chain.head(columns - pad + BLOCK_TOKENS - 1)
            for row, (chain, pad) in enumerate(zip(chains, prompts.pads, strict=True))
            if pad < columns
        }
        reached = min(prompts.pads[row] + kept.lookup(head) for row, head in heads.items())
        if reached >= columns:
            spans = [_span(layers, columns, room) for layers in groups]
            loads, tensors = _load(kept, groups, spans, prompts.pads, heads)
            confirmed = confirm()
            reached = min(prompts.pads[row] + tokens_moved(load) for row, load in loads.items())
            if not confirmed:
                return None
            if reached >= columns:
                for layers, own, span in zip(groups, tensors, spans, strict=True):
                    layers.install(cache, own, span.start, columns)
                return columns
            del tensors
        columns = reached
    return 0


def _span(layers: Layers, columns: int, room: int) -> range:
    """The columns to allocate: a window with the blocks at both its ends, or all of them."""
    if layers.window:
        return range(max(columns - layers.window - 2 * BLOCK_TOKENS, 0), columns + BLOCK_TOKENS)
    return range(room)


def _load(
    kept: Cache,
    groups: Sequence[Layers],
    spans: Sequence[range],
    pads: Sequence[int],
    heads: dict[int, Chain],
) -> tuple[dict[int, Future[int]], list[Tensors]]:
    """Starts a load for each row. Returns those, and each group's tensors."""
    tensors = [
        _allocate(layers, len(pads), len(span)) for layers, span in zip(groups, spans, strict=True)
    ]
    for own, span in zip(tensors, spans, strict=True):
        for row in (row for row, pad in enumerate(pads) if pad > span.start):
            for tensor in own.values():
                tensor[row, :, : pads[row] - span.start] = 0  # a NaN would get through the mask
    loads = {}
    for row, head in heads.items():
        blocks = [
            layers.blocks(own, row, span.start - pads[row], head.tokens)
            for layers, own, span in zip(groups, tensors, spans, strict=True)
        ]
        loads[row] = kept.load(head, blocks)
    return loads, tensors


def _allocate(layers: Layers, rows: int, columns: int) -> Tensors:
    shapes = layers.shapes(rows, columns)
    if any(sample.device.type != "cpu" for sample in layers.samples.values()):
        return {place: layers.samples[place].new_empty(shape) for place, shape in shapes.items()}

    # NumPy asks for huge pages for a large array, which are several times as quick to first touch.
    sizes = {p: math.prod(shape) * layers.samples[p].element_size() for p, shape in shapes.items()}
    tensors: dict[Place, torch.Tensor] = {}
    for places in batched(sizes, sizes.values(), _SLAB_BYTES):
        starts = np.cumsum([0, *(_aligned(sizes[place]) for place in places)])
        slab = np.empty(starts[-1] + _ALIGNMENT, np.uint8)
        for place, start in zip(places, starts + -slab.ctypes.data % _ALIGNMENT, strict=False):
            data = torch.from_numpy(slab[start : start + sizes[place]])
            tensors[place] = data.view(layers.samples[place].dtype).view(shapes[place])
    return tensors


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
