"""Computes prefixes ahead of time: the work behind `kvkeep warm`."""

import math
from collections.abc import Iterable, Sequence

import torch

from kvkeep.engines.transformers.attachment import attach
from kvkeep.engines.transformers.commands.chat import load_model
from kvkeep.store import Store


class Warmer:
    def __init__(self, name: str, store: Store) -> None:
        self._model = load_model(name)
        self._attachment = attach(self._model, store)
        config = self._model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or math.inf

    def warm(self, tokens: Sequence[int]) -> None:
        """Raises ValueError."""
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

    def found_in(self, store: Store, prefixes: Iterable[Sequence[int]]) -> list[int]:
        """The leading tokens of each that `store` has. It can warm nothing after this."""
        with attach(self._model, store) as attachment:
            return list(map(attachment.lookup, prefixes))
