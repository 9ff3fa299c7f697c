"""What vLLM's scheduler does, as the store's events; and the store's figures on `/metrics`."""

import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY

from kvkeep.cache.cache import Cache
from kvkeep.engines.hooks import wrap
from kvkeep.engines.vllm.keys import RequestKeys
from kvkeep.engines.vllm.lookups import Ranks, fitted
from kvkeep.inspection import snapshot_of
from kvkeep.metrics.events import Compute, Decode, Event, Miss, Prefill, Reason
from kvkeep.metrics.prometheus import StoreCollector
from kvkeep.metrics.snapshot import Snapshot

log = logging.getLogger("kvkeep")


class Meter:
    """There is one scheduler for all ranks, so nothing is counted twice."""

    def __init__(self, record: Callable[[Event], None], scheduler: Any) -> None:
        """`scheduler` is vLLM's own, which tells a connector of neither timings nor drafts."""
        self._record, self._requests = record, scheduler.requests
        self._prefills: dict[int, tuple[float, int]] = {}
        self._last_output = 0.0
        wrap(scheduler, ["update_from_output"], self._stepped)
        wrap(scheduler, ["make_spec_decoding_stats"], self._verified)

    def planned(self, step: Any) -> None:
        scheduled = ((self._requests[id_], n) for id_, n in step.num_scheduled_tokens.items())
        left = (min(r.num_prompt_tokens - r.num_computed_tokens, n) for r, n in scheduled)
        if tokens := sum(max(count, 0) for count in left):
            self._prefills[id(step)] = time.monotonic(), tokens

    def started(self, request: Any, keys: RequestKeys, offered: range, ranks: Ranks) -> None:
        """At a request's first step, when vLLM has taken back any tokens that failed to load."""
        tokens, hit = request.num_prompt_tokens, request.num_computed_tokens
        restored = len(range(offered.start, min(offered.stop, hit)))
        chain = keys.chain(tokens, ranks.revision)
        cache: Cache | None = next(iter(ranks.visible()), None)
        if chain.tokens <= hit < tokens - chain.block_tokens:
            why = "the request has an adapter, image or session that cannot be identified"
            self._record(Prefill(tokens, restored, Miss(Reason.UNCACHEABLE, why, hit)))
        elif cache:
            cache.record_prefill(fitted(chain, cache), tokens, restored, hit - restored)
        else:  # the workers' stores are on other machines
            self._record(Prefill(tokens, restored))

    def _stepped(
        self, method: Callable[..., object], step: Any, *args: Any, **kwargs: Any
    ) -> object:
        now = time.monotonic()
        if prefill := self._prefills.pop(id(step), None):
            planned_at, tokens = prefill
            # Under async scheduling, a step is planned while the one before it still runs.
            self._record(Compute(tokens, now - max(planned_at, self._last_output)))
        self._last_output = now
        return method(step, *args, **kwargs)

    def _verified(self, method: Callable[..., object], stats: object, **counts: Any) -> object:
        ungrammatical = counts.get("num_invalid_spec_tokens") or {}
        proposed = counts["num_draft_tokens"] - ungrammatical.get(counts.get("request_id"), 0)
        self._record(Decode(1, proposed, counts["num_accepted_tokens"]))
        return method(stats, **counts)


@functools.cache
def export(store: Path) -> None:
    """Adds the store's figures to this process's Prometheus registry, once."""

    def snapshot() -> Snapshot:
        try:
            return snapshot_of(store)
        except OSError as error:  # which would take vLLM's own metrics with it
            log.debug("kvkeep: cannot read metrics: %s", error)
            return Snapshot()

    REGISTRY.register(StoreCollector(snapshot))
