"""Tells cache-aware routers, through vLLM's KV event stream, what this machine's tiers hold.

Any process may evict an entry, so the prompts that this engine has served are checked in turn, in
the background. A remote is the same for every replica, and so is no news to a router.
"""

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from kvkeep.arrays import Ints
from kvkeep.cache.cache import Cache
from kvkeep.engines.vllm.lookups import fitted
from kvkeep.engines.vllm.messages import LayerGroup
from kvkeep.identity.chain import Chain
from kvkeep.layout.groups import longest_hit
from kvkeep.workers import Workers

_MEDIA = {"memory": kv_events.MEDIUM_CPU, "disk": kv_events.MEDIUM_STORAGE}
_MOST_BLOCKS = 1 << 20  # past that, prompts are reported as removed, and no longer checked
_CHECKED_AT_ONCE = 64  # prompts
_PERIOD = 0.25  # seconds


@dataclass
class _Prompt:
    chain: Chain
    hashes: list[Any]
    tokens: Ints
    extra_keys: list[Any]
    lora: Any
    held: Counter[str] = field(default_factory=Counter)
    """By tier, the leading blocks that routers have been told of."""


class Events:
    def __init__(
        self, groups: Sequence[LayerGroup], hash_tokens: int, caches: Callable[[], Sequence[Cache]]
    ) -> None:
        """Events name the blocks of the group that reaches furthest back, if a hit can use them."""
        self._group = max(groups, key=lambda group: group.kind.reach or np.inf)
        self._hash_tokens, self._caches = hash_tokens, caches
        self._thread = Workers("events", 1)
        self._saving: dict[int, tuple[Any, Chain]] = {}
        self._fresh: dict[str, tuple[Any, Chain]] = {}
        self._survey: Future[list[Any]] | None = None
        self._due = 0.0
        # Only the thread touches these.
        self._prompts: OrderedDict[str, _Prompt] = OrderedDict()
        self._blocks = 0
        self._claims: dict[str, Counter[Any]] = {tier: Counter() for tier in _MEDIA}

    @property
    def pending(self) -> bool:
        return bool(self._fresh or self._survey)

    def watch(self, request: Any, chain: Chain, save: int | None = None) -> None:
        """Looks at the chain soon, or once the save with that number is over."""
        if save is None:
            self._fresh[request.request_id] = request, chain
        else:
            self._saving[save] = request, chain

    def saved(self, number: int) -> None:
        if watched := self._saving.pop(number, None):
            self.watch(*watched)

    def take(self) -> list[Any]:
        """Never waits."""
        if self._survey:
            if not self._survey.done():
                return []
            survey, self._survey = self._survey, None
            return survey.result()
        if self._fresh or time.monotonic() > self._due:
            fresh, self._fresh, self._due = self._fresh, {}, time.monotonic() + _PERIOD
            self._survey = self._thread.submit(self._look, fresh)
        return []

    def close(self) -> None:
        self._thread.stop(timeout=1)

    def _look(self, fresh: dict[str, tuple[Any, Chain]]) -> list[Any]:
        events: list[Any] = []
        older = list(itertools.islice(self._prompts, _CHECKED_AT_ONCE))
        for name, (request, chain) in fresh.items():
            prompt, earlier = self._describe(request, chain), self._prompts.get(name)
            self._prompts[name] = prompt
            self._blocks += len(prompt.hashes)
            events += self._tell(prompt, self._held(chain))
            if earlier:
                events += self._forget(earlier)
        for name in older:
            prompt = self._prompts.pop(name)
            events += self._tell(prompt, self._held(prompt.chain))
            if prompt.held.total() and self._blocks <= _MOST_BLOCKS:
                self._prompts[name] = prompt
            else:
                events += self._forget(prompt)
        return events

    def _forget(self, prompt: _Prompt) -> Iterator[Any]:
        self._blocks -= len(prompt.hashes)
        return self._tell(prompt, dict.fromkeys(_MEDIA, 0))

    def _describe(self, request: Any, chain: Chain) -> _Prompt:
        size, extra_keys, media = self._group.block_tokens, [], 0
        hashes = kv_cache_utils.resolve_block_hashes(request.block_hashes, self._hash_tokens, size)
        blocks = min(len(hashes), chain.tokens // size)
        for start in range(0, blocks * size, size):
            keys, media = kv_cache_utils.generate_block_hash_extra_keys(
                request, start, start + size, media
            )
            extra_keys.append(keys)
        return _Prompt(
            chain.head(blocks * size),
            [kv_cache_utils.maybe_convert_block_hash(hashes[block]) for block in range(blocks)],
            np.array(request.all_token_ids[: blocks * size], np.int32),
            extra_keys,
            request.lora_request,
        )

    def _held(self, chain: Chain) -> dict[str, int]:
        caches = self._caches()
        layout = [group for cache in caches for group in cache.layout]
        held = [cache.held(fitted(chain, cache)) for cache in caches]
        masks = {tier: [mask for own in held for mask in own[tier]] for tier in _MEDIA}
        hits = {tier: longest_hit(layout, own) if caches else 0 for tier, own in masks.items()}
        return {tier: tokens // self._group.block_tokens for tier, tokens in hits.items()}

    def _tell(self, prompt: _Prompt, held: dict[str, int]) -> Iterator[Any]:
        """Prompts share blocks, which are stored with the first and removed with the last."""
        for tier, blocks in held.items():
            before, now = prompt.held[tier], min(blocks, len(prompt.hashes))
            prompt.held[tier], claims = now, self._claims[tier]
            first = next((b for b in range(before, now) if prompt.hashes[b] not in claims), now)
            claims.update(prompt.hashes[before:now])
            if first < now:
                yield self._stored(prompt, first, now, _MEDIA[tier])
            claims.subtract(prompt.hashes[now:before])
            if gone := [block for block in prompt.hashes[now:before] if not claims[block]]:
                for block in gone:
                    del claims[block]
                yield kv_events.BlockRemoved(gone, _MEDIA[tier], self._group.index_in_vllm)

    def _stored(self, prompt: _Prompt, start: int, stop: int, medium: str) -> Any:
        size, lora = self._group.block_tokens, prompt.lora
        return kv_events.BlockStored(
            block_hashes=prompt.hashes[start:stop],
            parent_block_hash=prompt.hashes[start - 1] if start else None,
            token_ids=prompt.tokens[start * size : stop * size].tolist(),
            block_size=size,
            lora_id=lora and lora.adapter_id,
            medium=medium,
            lora_name=lora and lora.name,
            extra_keys=kv_cache_utils.to_event_extra_keys(prompt.extra_keys[start:stop]),
            group_idx=self._group.index_in_vllm,
        )
