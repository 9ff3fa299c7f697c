"""What the simulator needs of a model: its tokenizer, and the size of its KV."""

import json
import zlib
from contextlib import suppress
from functools import cached_property
from typing import Any

from kvkeep.extras import needing

with needing("kvkeep[transformers]"):
    from jinja2 import TemplateError
    from transformers import AutoConfig, AutoTokenizer

_STATELESS = ("linear_attention", "mamba", "conv", "mlp", "moe")  # layers with no KV a token
_NUMBER_BYTES = 2


class ServedModel:
    def __init__(self, name: str) -> None:
        """Raises OSError or ValueError if it cannot be loaded."""
        self._name, self._config = name, AutoConfig.from_pretrained(name).get_text_config()

    @property
    def token_bytes(self) -> int:
        """With 16-bit KV, over all ranks."""
        config: Any = self._config
        if not hasattr(config, "num_attention_heads"):
            raise ValueError("it has no attention layers: give --token-bytes")
        kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
        if rank := getattr(config, "kv_lora_rank", None):
            numbers = rank + config.qk_rope_head_dim
        else:
            heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
            size = getattr(config, "head_dim", None)
            numbers = 2 * heads * (size or config.hidden_size // config.num_attention_heads)
        return int(sum(kind not in _STATELESS for kind in kinds) * numbers * _NUMBER_BYTES)

    def tokenize(self, request: dict[str, Any]) -> list[int]:
        """The prompt of a chat or completion request. Raises ValueError."""
        messages, prompt = request.get("messages"), request.get("prompt")
        if messages is None and isinstance(prompt, list):
            if len(prompt) != 1:
                raise ValueError("it has a batch of prompts: write one a line")
            (prompt,) = prompt
        if messages is None and isinstance(prompt, str):
            return self._encode(prompt, special=True)
        if not (isinstance(messages, list) and messages):
            raise ValueError("a request needs hash_ids, a list of messages, or a prompt")
        if not self._tokenizer.chat_template:
            text = "\n\n".join(str(_plain(message)["content"]) for message in messages)
            return self.tokenize({"prompt": text})
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_plain, messages)),
                tools=request.get("tools") or None,
                add_generation_prompt=True,
                tokenize=False,
                **request.get("chat_template_kwargs") or {},
            )
            return self._encode(text, special=False)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses it: {error}") from None

    def _encode(self, text: str, *, special: bool) -> list[int]:
        whole = text.encode(errors="replace").decode()  # logs cut emoji in half
        return list(self._tokenizer.encode(whole, add_special_tokens=special, verbose=False))

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._name)


def _plain(message: Any) -> dict[str, Any]:
    """Templates take text. An image or a sound counts as a few tokens that tell it from others."""
    if not isinstance(message, dict) or "role" not in message:
        raise ValueError("every message must be an object with a role")
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    plain = message | {"content": content}
    if isinstance(calls := message.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_parsed, calls))
    return plain


def _parsed(call: Any) -> Any:
    """The API has a call's arguments as JSON text, which servers parse for the template."""
    with suppress(LookupError, TypeError, ValueError):
        arguments = json.loads(call["function"]["arguments"] or "{}")
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call


def _text_of(part: Any) -> str:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return str(part["text"])
    return part if isinstance(part, str) else f"{zlib.crc32(json.dumps(part).encode()):x}"
