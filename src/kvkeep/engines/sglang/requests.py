"""Counts requests for the metrics. A back end sees only pages, so this watches the scheduler."""

import functools
import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_spec

from kvkeep.engines.hooks import wrap
from kvkeep.engines.sglang.identity import Identity
from kvkeep.engines.sglang.pool import Pool
from kvkeep.metrics.events import Compute, Decode, Event, Miss, Prefill, Reason

log = logging.getLogger("kvkeep")

_attached: list["Requests"] = []


class Requests:
    """For one rank of a model's replica, so that no request counts twice."""

    def __init__(self, identity: Identity, pool: Pool | None, record: Callable[[Event], None]):
        self._identity, self._pool, self._record = identity, pool, record
        self._counted = weakref.WeakSet[Any]()
        self._before: tuple[int, int] | None = None
        if module := sys.modules.get("sglang.srt.managers.scheduler"):
            _watch(module.Scheduler)
            _attached.append(self)

    def close(self) -> None:
        if self in _attached:
            _attached.remove(self)

    def before_batch(self, scheduler: Any, batch: Any) -> None:
        """By now a new request's load is over, and none of its own pages has been written."""
        self._before = self._before or _prefill_totals(scheduler)
        if batch.forward_mode.is_extend():
            for request in batch.reqs:
                if request not in self._counted and not request.output_ids:
                    self._counted.add(request)
                    if not request.rid.startswith(HEALTH_CHECK_RID_PREFIX):
                        self._count(scheduler, request)

    def after_batch(self, scheduler: Any, batch: Any, result: Any) -> None:
        if batch.forward_mode.is_extend() and (before := self._before):
            self._before = tokens, microseconds = _prefill_totals(scheduler)
            self._record(Compute(tokens - before[0], (microseconds - before[1]) / 1e6))
        elif batch.forward_mode.is_decode() and not batch.spec_algorithm.is_none():
            spec, steps = get_spec(), len(batch.reqs)
            tokens = spec.speculative_num_draft_tokens
            drafts = tokens - 1 if tokens else spec.speculative_num_steps  # as SGLang counts them
            self._record(Decode(steps, steps * drafts, result.num_correct_drafts))

    def _count(self, scheduler: Any, request: Any) -> None:
        tokens, restored = len(request.origin_input_ids), request.cached_tokens_storage
        model = self._identity.current()
        if not model or request.skip_radix_cache_insert:
            why = "has embeddings of its own" if model else "came between an update and a flush"
            self._record(Prefill(tokens, restored, Miss(Reason.UNCACHEABLE, why, restored)))
        elif not self._pool:
            self._record(Prefill(tokens, restored))
        else:
            hit = request.cached_tokens_device + request.cached_tokens_host + restored
            self._pool.record_prefill(model, _edge(scheduler, request, hit), tokens, restored, hit)


def _prefill_totals(scheduler: Any) -> tuple[int, int]:
    return scheduler.total_prefill_uncached_tokens, scheduler.total_prefill_busy_us


def _edge(scheduler: Any, request: Any, hit: int) -> list[str]:
    """The keys of the last page that hit and of the page after it, as far as those exist."""
    tree, page = scheduler.tree_cache, scheduler.page_size
    last = tree.get_last_hash_value(request.last_node) if hit else None
    bigrams = tree.tree_core.is_eagle
    following = RadixKey(
        request.origin_input_ids[hit : hit + page + bigrams],
        extra_key=request.extra_key,
        is_bigram=bigrams,
        cache_salt=request.cache_salt,
    )
    after = get_storage_hash_str(following, last, page_size=page) if len(following) == page else []
    return [last or "", *after] if hit else after


@functools.cache
def _watch(scheduler: type) -> None:
    wrap(scheduler, ["run_batch"], _run)
    wrap(scheduler, ["process_batch_result"], _process)


def _run(run: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    _tell(Requests.before_batch, scheduler, batch)
    return run(scheduler, batch, *args, **kwargs)


def _process(process: Callable[..., None], scheduler: Any, batch: Any, result: Any) -> None:
    process(scheduler, batch, result)
    _tell(Requests.after_batch, scheduler, batch, result)


def _tell(method: Callable[..., None], *arguments: object) -> None:
    try:
        for requests in _attached[:1]:
            method(requests, *arguments)
    except (AttributeError, TypeError) as error:  # these are internals, and metrics are optional
        log.warning("kvkeep: cannot count requests in this version of SGLang: %s", error)
        _attached.clear()
