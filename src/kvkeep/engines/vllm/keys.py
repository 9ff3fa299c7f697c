"""A request's chain: its tokens, and whatever else of the request shapes their KV."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from numpy.lib.stride_tricks import sliding_window_view

from kvkeep.engines.vllm.content import Content
from kvkeep.engines.vllm.messages import Adapter
from kvkeep.identity.chain import Chain, token_ids

_TOKENS_ALONE, _NOT_YET_READ = Content(), Content(known_tokens=0)


@dataclass(frozen=True)
class Hashing:
    """What all of an engine's requests have in common."""

    block_tokens: int
    lookahead: int = 0
    """How many later tokens the KV of an EAGLE or MTP draft depends on."""
    adapter_settings: object = None


class RequestKeys:
    def __init__(self, request: Any, hashing: Hashing, content: Future[Content] | None) -> None:
        self._request, self._hashing, self._reading = request, hashing, content
        self._last: tuple[object, Chain] | None = None

    @property
    def ready(self) -> bool:
        return self._content is not _NOT_YET_READ

    @property
    def adapter(self) -> Adapter | None:
        if not (content := self._content.adapter):
            return None
        lora = self._request.lora_request
        return Adapter(lora.lora_int_id, lora.lora_name, lora.path, lora.load_inplace, content)

    @property
    def known_tokens(self) -> int:
        """The leading tokens whose KV can be named. Drafts are not among a request's tokens."""
        if self._request.resumable:  # a streaming session rewrites its own past
            return 0
        if (pooling := self._request.pooling_params) and pooling.extra_kwargs:  # token types
            return 0
        known: int = min(self._request.num_tokens, self._content.known_tokens)
        return max(known - self._hashing.lookahead, 0)

    def chain(self, tokens: int, revision: str | None) -> Chain:
        """Of at most `tokens` tokens. `revision` stands for weights that were updated."""
        blocks = self.known_tokens // self._hashing.block_tokens
        if self._last is None or self._last[0] != (blocks, revision):
            self._last = (blocks, revision), self._hash(blocks, revision)
        return self._last[1].head(tokens)

    @property
    def _content(self) -> Content:
        if self._reading is None:
            return _TOKENS_ALONE
        return self._reading.result() if self._reading.done() else _NOT_YET_READ

    def _hash(self, blocks: int, revision: str | None) -> Chain:
        """Each block is hashed together with the tokens that it looks ahead to."""
        size, ahead = self._hashing.block_tokens, self._hashing.lookahead
        ids = self._request.all_token_ids[: blocks * size + ahead]
        if ahead and blocks:
            ids = sliding_window_view(token_ids(ids), size + ahead)[::size].ravel()
        marks = [
            (max(position - ahead, 0) // size * (size + ahead), (position, content))
            for position, content in self._content.marks
        ]
        salt, context = self._request.cache_salt or None, self._context(revision)
        chain = Chain.from_tokens(ids, size + ahead, salt=salt, context=context, marks=marks)
        return replace(chain, block_tokens=size) if ahead else chain

    def _context(self, revision: str | None) -> object:
        context: dict[str, object] = {"weights": revision} if revision else {}
        if adapter := self._content.adapter:
            fused = self._request.lora_request.is_3d_lora_weight
            context["adapter"] = adapter, fused, self._hashing.adapter_settings
        return context or None
