"""Computes prefixes ahead of time: the work behind `kvkeep warm`."""

import math
from collections.abc import Sequence

import torch

from kvkeep.engines.transformers.attachment import attach
from kvkeep.engines.transformers.chat import load_model
from kvkeep.store import Store


class Warmer:
    def __init__(self, name: str, store: Store) -> None:
        self._model = load_model(name)
        self._attachment = attach(self._model, store)
        config = self._model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or math.inf

    def warm(self, tokens: Sequence[int]) -> int:
        """Returns the leading tokens that are then stored. Raises ValueError."""
        if len(tokens) >= self._context:
            raise ValueError(
                f"it has {len(tokens):,} tokens, and the model's context is {self._context:,}"
            )
        # One more, since engines never store the state at a prompt's very last token.
        prompt = torch.tensor([[*tokens, 0]], device=self._model.device)
        self._model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1, do_sample=False
        )
        if (reuse := self._attachment.last) and reuse.reason:
            raise ValueError(reuse.reason)
        if self._attachment.store.flush():
            raise ValueError("its save was dropped: see `kvkeep doctor`")
        return self._attachment.lookup(tokens)
