"""A `DynamicCache` as layer groups: which tensors hold KV, and how to put them back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import cache_utils

from kvkeep.cache.job import NO_BLOCK, Blocks
from kvkeep.engines.transformers.prompts import BLOCK_TOKENS
from kvkeep.engines.transformers.reuse import UncacheableError
from kvkeep.layout.groups import Group, Kind
from kvkeep.layout.pages import Pages
from kvkeep.transfer.choice import mover_for

_KNOWN_LAYERS = (
    getattr(cache_utils, "DummyLayer", None),  # in 5.27, for a layer that holds no KV of its own
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
)
_STATES = ("conv_states", "recurrent_states")


class Place(NamedTuple):
    """Where a tensor lies in a cache. Recurrent layers number their states."""

    layer: int
    attribute: str
    number: int | None = None

    def read(self, cache: Any) -> torch.Tensor:
        held = getattr(cache.layers[self.layer], self.attribute)
        tensor: torch.Tensor = held if self.number is None else held[self.number]
        return tensor


Tensors = Mapping[Place, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Layers:
    """One layer group. Attention tensors are [row, head, column, channel], states [row, ...]."""

    samples: Tensors
    """Tensors of no rows, for their shapes, dtypes and devices."""
    window: int | None = None
    recurrent: bool = False

    def group(self) -> Group:
        if self.recurrent:
            kind = Kind.state()
        elif self.window:
            # A hit that ends inside a block is loaded up to that block's end.
            kind = Kind.window(self.window + BLOCK_TOKENS - 1)
        else:
            kind = Kind.full()
        shapes = self.shapes(1, BLOCK_TOKENS)
        block = {place: self.samples[place].new_empty(shape) for place, shape in shapes.items()}
        blocks = self.blocks(block, row=0, offset=0, tokens=BLOCK_TOKENS)
        assert blocks
        return blocks.mover.pages.group(kind, BLOCK_TOKENS)

    def shapes(self, rows: int, columns: int) -> dict[Place, tuple[int, ...]]:
        return {
            place: (rows, *t.shape[1:])
            if self.recurrent
            else (rows, t.shape[1], columns, t.shape[3])
            for place, t in self.samples.items()
        }

    def read(self, cache: Any) -> Tensors:
        return {place: place.read(cache) for place in self.samples}

    def begun(self, cache: Any) -> bool:
        return all(getattr(place.read(cache), "ndim", 0) > 1 for place in self.samples)

    def first_column(self, cache: Any) -> int:
        layer = cache.layers[next(iter(self.samples)).layer]
        return int(layer.cumulative_length - layer.keys.shape[2]) if self.window else 0

    def blocks(self, tensors: Tensors, row: int, offset: int, tokens: int) -> Blocks | None:
        """The whole blocks that `row` holds of a prompt's first `tokens` tokens.

        Its first column is token `offset`, which is negative in padding. A state is the one after
        all the `tokens`.
        """
        if self.recurrent:
            first, stop = tokens // BLOCK_TOKENS - 1, tokens // BLOCK_TOKENS
        else:
            first = max(-(-offset // BLOCK_TOKENS), 0)
            stop = min(offset + min(t.shape[2] for t in tensors.values()), tokens) // BLOCK_TOKENS
        if not 0 <= first < stop:
            return None
        if self.recurrent:
            pages = Pages({place: t[row : row + 1] for place, t in tensors.items()})
        else:
            columns = slice(first * BLOCK_TOKENS - offset, stop * BLOCK_TOKENS - offset)
            paged = (
                torch.unflatten(t[row, :, columns], 1, (-1, BLOCK_TOKENS)) for t in tensors.values()
            )
            pages = Pages(dict(zip(tensors, paged, strict=True)), block_axis=1)
        return Blocks(mover_for(pages), np.r_[np.full(first, NO_BLOCK), : stop - first])

    def install(self, cache: Any, tensors: Tensors, offset: int, columns: int) -> None:
        """Makes an empty `cache` hold `columns` columns. The tensors start at column `offset`."""
        for place, tensor in tensors.items():
            layer = cache.layers[place.layer]
            if place.attribute == "recurrent_states":
                layer.update_recurrent_state(tensor, place.number)
            elif place.attribute == "conv_states":
                layer.update_conv_state(tensor, place.number)
                if hasattr(layer, "cumulative_length_linear"):  # 5.27 took the state for a prompt
                    layer.cumulative_length_linear.fill_(columns)
            elif place.attribute == "keys":
                values = tensors[place._replace(attribute="values")]
                start = max(columns - self.window + 1, 0) if self.window else 0
                layer.lazy_initialization(tensor, values)
                layer.keys = tensor[:, :, start - offset : columns - offset]
                layer.values = values[:, :, start - offset : columns - offset]
                if self.window:
                    layer.cumulative_length = columns
                else:
                    _append_in_place(layer, tensor, values)


def check_cache(cache: Any) -> None:
    if cache is None:
        raise UncacheableError("the call has use_cache=False, or the model has a cache of its own")
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        raise UncacheableError("the call's cache is not the default dynamic one")
    for layer in cache.layers:
        if type(layer) not in _KNOWN_LAYERS:
            raise UncacheableError(f"the model's cache has a {type(layer).__name__}")


def groups_of(cache: Any, columns: int) -> list[Layers]:
    """The groups of a cache that holds one row of `columns` columns."""
    found: dict[tuple[int | None, bool], dict[Place, torch.Tensor]] = {}
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            window = getattr(layer, "sliding_window", None)
            for place in (Place(index, "keys"), Place(index, "values")):
                shape = place.read(cache).shape
                kept = min(columns, window - 1) if window else columns
                if len(shape) != 4 or 0 in shape or (shape[0], shape[2]) != (1, kept):
                    raise UncacheableError("the model's cache does not hold one entry a token")
                found.setdefault((window, False), {})[place] = place.read(cache)[:0].clone()
        for attribute in _STATES:
            for number, state in getattr(layer, attribute, {}).items():
                if state is not None:
                    if len(state) != 1:
                        raise UncacheableError("the model's cache does not hold one state a row")
                    place = Place(index, attribute, number)
                    found.setdefault((None, True), {})[place] = state[:0].clone()
    if not found:
        raise UncacheableError("the model has a cache of its own")
    return [Layers(samples, *kind) for kind, samples in found.items()]


def _append_in_place(layer: Any, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Has the layer's next update use the room in these tensors, instead of copying them whole."""

    def update(new_keys: torch.Tensor, new_values: torch.Tensor, *_: object, **__: object) -> Any:
        del layer.update
        start = layer.keys.shape[2]
        stop = start + new_keys.shape[2]
        keys[:, :, start:stop], values[:, :, start:stop] = new_keys, new_values
        layer.keys, layer.values = keys[:, :, :stop], values[:, :, :stop]
        return layer.keys, layer.values

    layer.update = update
