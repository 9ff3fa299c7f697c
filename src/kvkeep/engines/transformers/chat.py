"""One question to a model that is named by the user: the work behind `kvkeep generate`."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.modeling_layers import GradientCheckpointingLayer

from kvkeep.engines.transformers.attachment import Attachment, attach
from kvkeep.engines.transformers.reuse import Reuse
from kvkeep.store import Store

_LONG_PREFILL = 1.0  # seconds


class ChatError(Exception):
    """A mistake of the user's, in one line."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    reuse: Reuse
    ttft_s: float


def answer(
    name: str, prompt: str, max_new_tokens: int, store: Store | None, stream: bool
) -> Answer:
    """Decodes greedily. With `stream`, the text also goes to standard output as it comes."""
    transformers.logging.set_verbosity(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with _loading(name):
        config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    tokens = tokenize(tokenizer, prompt)
    length = tokens.shape[1]
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if length >= context:
        raise ChatError(
            f"the prompt has {length:,} tokens, and the context of {name} is {context:,} "
            "with the answer: shorten the prompt"
        )
    with _loading(name):
        model: Any = AutoModelForCausalLM.from_pretrained(name)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    tokens = tokens.to(model.device)

    with ExitStack() as stack:
        attachment = stack.enter_context(attach(model, store)) if store else None
        watcher = _Watcher(model, tokenizer, attachment, length, stream)
        stack.callback(watcher.end_prefill)
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(max_new_tokens, context - length),
            do_sample=False,
            num_beams=1,
            streamer=watcher,
        )
    text = tokenizer.decode(output[0, length:], skip_special_tokens=True)
    reuse = (attachment and attachment.last) or Reuse(reason="kvkeep is turned off")
    return Answer(str(text), length, reuse, watcher.ttft_s)


def tokenize(tokenizer: Any, prompt: str) -> torch.Tensor:
    """The prompt as a user's turn, or as it is for a model with no chat template."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        encoded = tokenizer(prompt, return_tensors="pt")
    tokens: torch.Tensor = encoded["input_ids"]
    return tokens


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ChatError(f"cannot load the model {name!r}: {cause}") from error


class _Watcher(TextStreamer):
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
        self._bar.update((output[0] if isinstance(output, tuple) else output).shape[-2])
