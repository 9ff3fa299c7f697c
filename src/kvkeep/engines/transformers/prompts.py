"""The prompts in the arguments of a forward pass, if tokens alone decide their KV."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvkeep.arrays import Ints
from kvkeep.engines.transformers.reuse import UncacheableError
from kvkeep.identity.chain import Chain

BLOCK_TOKENS = 16
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by version and kind of model

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", "position_ids", "cache_position", *_TOKEN_TYPES)
_UNDERSTOOD = {
    *_PER_TOKEN,
    *CACHE_ARGUMENTS,
    *("attention_mask", "use_cache", "return_dict", "logits_to_keep"),
}

Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class Prompts:
    """A left-padded batch. A column is a position in the padded rows."""

    tokens: Ints
    pads: list[int]
    context: list[str]
    """The token types that were given: some models add an embedding for type 0."""

    @classmethod
    def read(cls, inputs: Inputs, columns: int) -> "Prompts":
        """What follows the first `columns` columns is a draft."""
        for name, value in inputs.items():
            given = (
                value is not None
                and value is not False
                and not (isinstance(value, dict) and not value)
            )
            if given and name not in _UNDERSTOOD:
                raise UncacheableError(f"the call has {name}")
        types = [name for name in _TOKEN_TYPES if inputs.get(name) is not None]
        if any(inputs[name].any() for name in types):
            raise UncacheableError("the call has token types other than 0")
        tokens = inputs["input_ids"].cpu()
        if tokens.ndim != 2:
            raise UncacheableError("the model takes several tokens a position")
        pads = _pads(inputs.get("attention_mask"), tokens.shape)
        _check_positions(inputs.get("position_ids"), pads, tokens.shape[1])
        return cls(tokens[:, :columns].long().numpy().copy(), pads.tolist(), types)

    @property
    def columns(self) -> int:
        return int(self.tokens.shape[1])

    def chain(self, row: int, tokens: Ints) -> Chain:
        """The chain of `tokens`, which are padded as `row` is."""
        return Chain.from_tokens(
            tokens[self.pads[row] :], BLOCK_TOKENS, context=self.context or None
        )

    def count(self, columns: int) -> int:
        """The tokens of distinct prompts in the first `columns` columns."""
        return sum(max(columns - self.pads[row], 0) for row in self.distinct_rows())

    def distinct_rows(self) -> list[int]:
        """One row for each prompt: beams and samples repeat theirs."""
        rows = {(own.tobytes(), self.pads[row]): row for row, own in enumerate(self.tokens)}
        return list(rows.values())


def cache_of(inputs: Inputs) -> Any:
    return next((inputs[name] for name in CACHE_ARGUMENTS if name in inputs), None)


def cut(inputs: Inputs, start: int, stop: int) -> dict[str, Any]:
    """The arguments for the columns from `start` to `stop` alone."""
    part = dict(inputs)
    for name in _PER_TOKEN:
        if inputs.get(name) is not None:
            part[name] = inputs[name][..., start:stop].contiguous()
    if isinstance(mask := inputs.get("attention_mask"), torch.Tensor):
        part["attention_mask"] = mask[:, :stop]
    return part


def _pads(mask: Any, shape: torch.Size) -> torch.Tensor:
    # A model without attention layers gets a dict, with a mask for each kind of layer.
    if mask is None or (isinstance(mask, dict) and all(m is None for m in mask.values())):
        return torch.zeros(shape[0], dtype=torch.long, device="cpu")
    if isinstance(mask, torch.Tensor) and mask.shape == shape:
        mask = mask.cpu()
        pads: torch.Tensor = (mask == 0).sum(1)
        if (mask == (torch.arange(shape[1], device="cpu") >= pads[:, None])).all():
            return pads
    raise UncacheableError("the attention mask hides more than left padding")


def _check_positions(positions: torch.Tensor | None, pads: torch.Tensor, columns: int) -> None:
    if positions is None:
        if pads.any():
            raise UncacheableError("the batch is padded, and the model takes no position_ids")
        return
    expected = np.arange(columns) - pads.numpy()[:, None]
    given = positions.cpu().numpy()
    if given.shape[-1] != columns or ((given != expected) & (expected >= 0)).any():
        raise UncacheableError("position_ids do not count from 0")
