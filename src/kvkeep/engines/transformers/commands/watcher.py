"""What a person sees while `kvkeep generate` runs."""

import time
from typing import Any

import torch
from tqdm import tqdm
from transformers import TextStreamer
from transformers.modeling_layers import GradientCheckpointingLayer

from kvkeep.engines.transformers.attachment import Attachment

_LONG_PREFILL = 1.0  # seconds


class Watcher(TextStreamer):
    """Shows the prefill's progress, layer by layer, and times the first token."""

    def __init__(
        self, model: Any, tokenizer: Any, attachment: Attachment | None, length: int, stream: bool
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.ttft_s = 0.0
        self._attachment, self._length, self._stream = attachment, length, stream
        layers = [
            m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)
        ]
        self._hooks = [layer.register_forward_hook(self._layer_done) for layer in layers]
        self._bar = tqdm(
            desc="Reading the prompt",
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            delay=_LONG_PREFILL,
            leave=False,
        )
        self._started = time.perf_counter()

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt and not self.ttft_s:
            self.ttft_s = time.perf_counter() - self._started
            self.end_prefill()
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._stream:
            super().on_finalized_text(text, stream_end)

    def end_prefill(self) -> None:
        self._bar.close()
        for hook in self._hooks:
            hook.remove()

    def _layer_done(self, _: object, __: object, output: Any) -> None:
        reuse = self._attachment and self._attachment.last
        self._bar.total = (self._length - (reuse.cached_tokens if reuse else 0)) * len(self._hooks)
        tokens = (output[0] if isinstance(output, tuple) else output).shape[-2]
        self._bar.update(min(tokens, self._bar.total - self._bar.n))  # drafts come on top
