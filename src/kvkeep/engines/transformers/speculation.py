"""What speculative decoding proposed and accepted, worked out from the target's forward passes."""

from torch import nn
from torch.utils.hooks import RemovableHandle

from kvkeep.engines.transformers.prompts import Inputs, cache_of
from kvkeep.metrics.events import Decode


class Speculation:
    """A pass takes the prompt or the latest token, then drafts. It gains the accepted ones and one.

    As in vLLM, a pass that has no drafts to verify is not a step.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._passes = self._steps = self._proposed = 0
        self._cache_id = 0

    def watching(self, model: nn.Module) -> RemovableHandle:
        """Counts every pass, for a model that serves one call alone."""
        return model.register_forward_pre_hook(
            lambda _, __, inputs: self.count(inputs), with_kwargs=True
        )

    def count(self, inputs: Inputs) -> None:
        """Takes the arguments of a pass as Transformers gave them, before any is cut."""
        cache = cache_of(inputs)
        self._cache_id = self._cache_id or id(cache)
        if id(cache) != self._cache_id:  # guidance runs the model on a cache of its own
            return
        drafts = inputs["input_ids"].shape[1] - (1 if self._passes else self._prompt_tokens)
        self._passes += 1
        self._steps += drafts > 0
        self._proposed += drafts

    def result(self, total_tokens: int) -> Decode:
        accepted = total_tokens - self._prompt_tokens - self._passes
        return Decode(self._steps, self._proposed, accepted)
