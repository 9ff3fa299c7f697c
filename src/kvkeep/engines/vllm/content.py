"""Digests of what a request brings besides tokens, which are too slow for vLLM's own thread."""

import hashlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kvkeep.identity.checkpoint import checkpoint_digest


class Content(NamedTuple):
    adapter: str | None = None
    marks: Sequence[tuple[int, object]] = ()
    """Token positions, and what takes effect there."""
    known_tokens: int = sys.maxsize
    """From this token on, something cannot be identified."""


def has_content(request: Any) -> bool:
    return bool(request.lora_request or request.mm_features or request.prompt_embeds is not None)


def content_of(request: Any, block_tokens: int, memo_dir: Path) -> Content:
    lora, adapter = request.lora_request, None
    if lora and not (adapter := checkpoint_digest(lora.path, None, memo_dir)):
        return Content(known_tokens=0)
    media = [(feature, _fields(feature.data)) for feature in request.mm_features]
    marks = [*itertools.starmap(_mark, media), *_embeddings(request, block_tokens)]
    unseen = (feature.mm_position.offset for feature, fields in media if not fields)
    return Content(adapter, marks, min(unseen, default=sys.maxsize))


def _embeddings(request: Any, size: int) -> Iterator[tuple[int, object]]:
    if (embeddings := request.prompt_embeds) is not None:
        is_token = request.prompt_is_token_ids or []
        for start in range(0, len(embeddings), size):
            block = slice(start, start + size)
            yield start, (_spelled(embeddings[block]), is_token[block])


def _mark(feature: Any, fields: object) -> tuple[int, object]:
    place = feature.mm_position
    span = place.offset, place.length, _spelled(place.is_embed)
    return place.offset, (feature.modality, feature.identifier, fields, span)


def _fields(item: Any) -> object:
    """What a media item holds, or None if the scheduler was not sent its tensors.

    Its identifier will not do: it may come from a name that the client made up for this run.
    """
    fields = item.get_data() if item else {}
    if not any(isinstance(value, torch.Tensor | list | tuple) for value in fields.values()):
        return None
    return {name: _spelled(value) for name, value in fields.items()}


def _spelled(value: Any) -> object:
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    if not isinstance(value, torch.Tensor):
        return repr(value)
    flat = value.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    content = hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()
    return str(value.dtype), value.shape, content
