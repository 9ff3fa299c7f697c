"""One question to a model that is named by the user: the work behind `kvkeep generate`."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kvkeep.engines.transformers.attachment import attach
from kvkeep.engines.transformers.commands.watcher import Watcher
from kvkeep.engines.transformers.reuse import Reuse
from kvkeep.engines.transformers.speculation import Speculation
from kvkeep.metrics.events import Decode
from kvkeep.store import Store

_LOOKUP_TOKENS = 10  # proposed a step, as Transformers' prompt lookup does by default


class ChatError(ValueError):
    """A mistake of the user's, in one line."""


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    reuse: Reuse
    ttft_s: float
    decode: Decode | None
    """None without speculation."""


def answer(
    name: str,
    prompt: str,
    max_new_tokens: int,
    store: Store | None,
    *,
    stream: bool,
    draft_name: str | None = None,
    prompt_lookup: bool = False,
) -> Answer:
    """Decodes greedily. With `stream`, the text also goes to standard output as it comes."""
    transformers.logging.set_verbosity(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tokenizer = _load_tokenizer(name)
    tokens = tokenize(tokenizer, prompt)
    length = tokens.shape[1]
    room = min(_room(own, length) for own in (name, draft_name) if own is not None)
    model = load_model(name)
    tokens = tokens.to(model.device)
    drafting = _drafting(model, tokenizer, draft_name, prompt_lookup)
    speculation = Speculation(length)

    with ExitStack() as stack:
        attachment = stack.enter_context(attach(model, store)) if store else None
        if store and draft_name is not None:  # now, so that hashing is not timed with the answer
            stack.enter_context(attach(drafting["assistant_model"], store))
        if drafting:  # counted here too, as there may be no store
            stack.enter_context(speculation.watching(model))
        watcher = Watcher(model, tokenizer, attachment, length, stream)
        stack.callback(watcher.end_prefill)
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(max_new_tokens, room),
            do_sample=False,
            num_beams=1,
            streamer=watcher,
            **drafting,
        )
    text = tokenizer.decode(output[0, length:], skip_special_tokens=True)
    reuse = (attachment and attachment.last) or Reuse(reason="kvkeep is turned off")
    decode = speculation.result(output.shape[1]) if drafting else None
    return Answer(str(text), length, reuse, watcher.ttft_s, decode)


def load_model(name: str) -> Any:
    with _loading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # they would be chosen for the CPU, where it is loaded
        )
    model, report = loaded
    # Transformers fills these with random numbers.
    if unfit := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ChatError(
            f"cannot load the model {name!r}: its files do not fit its config, as "
            f"{len(unfit)} of its tensors are missing or misshapen, such as {unfit[0]}"
        )
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")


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


def _load_tokenizer(name: str) -> Any:
    with _loading(name):
        AutoConfig.from_pretrained(name)  # its errors say more about a wrong name
    with _loading(name, "the tokenizer of"):
        return AutoTokenizer.from_pretrained(name)


def _room(name: str, prompt_tokens: int) -> float:
    """The tokens that the model's context leaves for an answer."""
    with _loading(name):
        config = AutoConfig.from_pretrained(name).get_text_config()
    context = getattr(config, "max_position_embeddings", None) or math.inf
    if prompt_tokens >= context:
        raise ChatError(
            f"the prompt has {prompt_tokens:,} tokens, and the context of {name} is {context:,} "
            "with the answer: shorten the prompt"
        )
    return context - prompt_tokens


def _drafting(
    model: Any, tokenizer: Any, draft_name: str | None, prompt_lookup: bool
) -> dict[str, Any]:
    """The arguments that make `generate` speculate."""
    if draft_name is None and not prompt_lookup:
        return {}
    draft = None if draft_name is None else load_model(draft_name)
    for own in (model, draft):
        if own is not None and getattr(own, "_is_stateful", False):  # 5.27 can rewind such state
            raise ChatError(f"{own.name_or_path} has recurrent state, so it cannot speculate")
    if draft is None:
        return {"prompt_lookup_num_tokens": _LOOKUP_TOKENS}
    if draft.config.get_text_config().vocab_size == model.config.get_text_config().vocab_size:
        return {"assistant_model": draft}
    theirs = _load_tokenizer(draft.name_or_path)
    return {"assistant_model": draft, "tokenizer": tokenizer, "assistant_tokenizer": theirs}


@contextmanager
def _loading(name: str, what: str = "the model") -> Iterator[None]:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1  # no hub name is like that
    if is_path and not os.path.exists(name):
        raise ChatError(f"cannot load {what} {name!r}: that folder does not exist")
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise ChatError(f"cannot load {what} {name!r}: {cause}") from error
