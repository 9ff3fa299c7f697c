"""A request's chain: its tokens, and whatever else of the request shapes their KV."""

import hashlib
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from kvkeep.engines.vllm.messages import Adapter
from kvkeep.identity.chain import Chain


@dataclass(frozen=True)
class Hashing:
    """What all of an engine's requests have in common."""

    block_tokens: int
    lookahead: int = 0
    """How many later tokens the KV of an EAGLE or MTP draft depends on."""
    adapter_settings: object = None


class RequestKeys:
    def __init__(self, request: Any, hashing: Hashing, adapter: Future[str | None] | None) -> None:
        """`adapter` resolves to the digest of the request's LoRA adapter, if it has one."""
        self._request, self._hashing, self._adapter = request, hashing, adapter
        media = [(feature, _content(feature.data)) for feature in request.mm_features]
        self._inputs = [*itertools.starmap(_mark, media), *self._embeddings()]
        self._last: tuple[object, Chain] | None = None
        unseen = (feature.mm_position.offset for feature, content in media if not content)
        self._first_unseen = min(unseen, default=2**62)

    @property
    def ready(self) -> bool:
        return self._adapter is None or self._adapter.done()

    @property
    def adapter(self) -> Adapter | None:
        if not (content := self._adapter and self.ready and self._adapter.result()):
            return None
        lora = self._request.lora_request
        return Adapter(lora.lora_int_id, lora.lora_name, lora.path, lora.load_inplace, content)

    @property
    def known_tokens(self) -> int:
        """The leading tokens whose KV can be named. Drafts are not among a request's tokens."""
        # A streaming session rewrites its own past.
        if self._request.resumable or (self._adapter and not self.adapter):
            return 0
        if (pooling := self._request.pooling_params) and pooling.extra_kwargs:  # token types
            return 0
        known: int = min(self._request.num_tokens, self._first_unseen) - self._hashing.lookahead
        return max(known, 0)

    def chain(self, tokens: int, revision: str | None) -> Chain:
        """Of at most `tokens` tokens. `revision` stands for weights that were updated."""
        size, ahead = self._hashing.block_tokens, self._hashing.lookahead
        known = self.known_tokens // size * size
        if self._last is None or self._last[0] != (known, revision):
            ids = self._request.all_token_ids[: known + ahead]
            marks = [(max(position - ahead, 0), content) for position, content in self._inputs]
            if ahead:
                ends = range(size, known + 1, size)
                marks += [(end - 1, list(ids[end : end + ahead])) for end in ends]
            chain = Chain.from_tokens(
                ids[:known],
                size,
                salt=self._request.cache_salt or None,
                context=self._context(revision),
                marks=marks,
            )
            self._last = (known, revision), chain
        return self._last[1].head(tokens)

    def _context(self, revision: str | None) -> object:
        context: dict[str, object] = {"weights": revision} if revision else {}
        if adapter := self.adapter:
            fused = self._request.lora_request.is_3d_lora_weight
            context["adapter"] = adapter.digest, fused, self._hashing.adapter_settings
        return context or None

    def _embeddings(self) -> Iterator[tuple[int, object]]:
        if (embeddings := self._request.prompt_embeds) is None:
            return
        size, is_token = self._hashing.block_tokens, self._request.prompt_is_token_ids or []
        data = embeddings.detach().cpu().contiguous().view(torch.uint8).numpy()
        for start in range(0, len(data), size):
            content = hashlib.sha256(data[start : start + size]).digest()
            yield start, (content, str(embeddings.dtype), is_token[start : start + size])


def _mark(feature: Any, content: object) -> tuple[int, object]:
    place = feature.mm_position
    span = place.offset, place.length, _spelled(place.is_embed)
    return place.offset, (feature.modality, feature.identifier, content, span)


def _content(item: Any) -> object:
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
    data = value.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return (
        str(value.dtype),
        value.shape,
        hashlib.sha256(data.view(torch.uint8).numpy().data).digest(),
    )
