"""The arguments of one call of `generate`, with the model's defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

_DRAFT_POSITION = 6
_WAYS_TO_DRAFT = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    defaults: Any
    """The model's generation config."""

    def setting(self, name: str) -> Any:
        configs = (self._given(1, "generation_config"), self.defaults)
        values = [self.kwargs.get(name), *(getattr(config, name, None) for config in configs)]
        return next((value for value in values if value is not None), None)

    @property
    def tokens(self) -> torch.Tensor | None:
        given = self._given(0, "inputs")
        given = self.kwargs.get("input_ids") if given is None else given
        return given if isinstance(given, torch.Tensor) and not given.is_floating_point() else None

    @property
    def pad(self) -> int | None:
        """What finished rows are filled with: the padding token, or else the first end token."""
        fillers = (self.setting(name) for name in ("pad_token_id", "eos_token_id"))
        ids = (int(t) for ids in fillers if ids is not None for t in torch.as_tensor(ids).ravel())
        return next(ids, None)

    @property
    def draft_model(self) -> Any:
        return self._given(_DRAFT_POSITION, "assistant_model")

    @property
    def drafts(self) -> bool:
        """Whether this is a round of drafts, which another call has asked for."""
        return bool(self.setting("is_assistant"))

    @property
    def verifies(self) -> bool:
        """Whether the call decodes speculatively. Transformers ignores drafts under beam search."""
        asked = self.draft_model is not None or any(map(self.setting, _WAYS_TO_DRAFT))
        return asked and not self.drafts and (self.setting("num_beams") or 1) == 1

    def prompt_lengths(self) -> list[int]:
        """Of the distinct prompts, as far as a call that no key describes lets them be told."""
        embedded = self.kwargs.get("inputs_embeds")
        rows = self.tokens if embedded is None else embedded
        if rows is None:
            return [0]
        mask = self.kwargs.get("attention_mask")
        if not isinstance(mask, torch.Tensor) or mask.shape != rows.shape[:2]:
            mask = torch.ones(rows.shape[:2])
        lengths = mask.count_nonzero(dim=1).tolist()
        keys = range(len(rows)) if embedded is not None else map(tuple, rows.flatten(1).tolist())
        return list(dict(zip(keys, lengths, strict=True)).values())

    def _given(self, position: int, name: str) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name)
