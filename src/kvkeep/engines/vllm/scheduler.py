"""The scheduler's side: decides what is loaded and what is saved."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvkeep.arrays import Ints
from kvkeep.cache.job import NO_BLOCK
from kvkeep.engines.vllm.content import content_of, has_content
from kvkeep.engines.vllm.events import Events
from kvkeep.engines.vllm.holds import Holds
from kvkeep.engines.vllm.keys import Hashing, RequestKeys
from kvkeep.engines.vllm.lookups import Lookup, Ranks
from kvkeep.engines.vllm.messages import Job, LayerGroup, Load, Report, Step
from kvkeep.engines.vllm.metrics import Meter
from kvkeep.layout.groups import Kind
from kvkeep.store import Store
from kvkeep.workers import Workers

_SAVE_EVERY = 256  # generated tokens; each save costs a pass over the whole chain
_ANSWER_LIFE = 1.0  # seconds for which a request that waits for room keeps its lookup
_CONTENTS_AT_ONCE = 4  # so that images do not queue behind a new adapter's files

Snapshots = Sequence[tuple[int, int, int]]
"""Recurrent states as vLLM offers them: the group, the block, and the tokens that it sums up."""


@dataclass(eq=False)
class _Progress:
    request: Any
    keys: RequestKeys
    lookup: Lookup | None = None
    expires: float | None = None
    start: int = 0
    """The tokens that vLLM had when it last asked."""
    loaded: int | None = None
    """From admission to the first step: the leading tokens that are known to come from here."""
    offered: range = range(0)
    counted: bool = False
    load_failed: bool = False
    saved: int = 0
    since: int = 0
    """None of the request's KV is older than this step."""


class Scheduler:
    def __init__(
        self,
        store: Store,
        manager: Any,
        groups: Sequence[LayerGroup],
        hashing: Hashing,
        meter: Meter,
        *,
        ranks: int,
        saves: bool,
        resumes_anywhere: bool,
    ) -> None:
        """`manager` is vLLM's `KVCacheManager`."""
        self._store, self._manager, self._groups, self._hashing = store, manager, groups, hashing
        self._ranks, self._saves = Ranks(store, ranks), saves
        # A reset of vLLM's own cache is all that it needs after weights were written in place.
        self.holds = Holds(manager, ranks, self.doubt_weights)
        self._resumes_anywhere, self.meter = resumes_anywhere, meter
        self.events = None
        if manager.enable_kv_cache_events:
            self.events = Events(groups, manager.block_pool.hash_block_size, self._ranks.visible)
        self._hasher = Workers("content", _CONTENTS_AT_ONCE)
        self._requests: dict[str, _Progress] = {}
        self._step = Step(1)
        self._save_numbers = itertools.count()
        self._oldest_block = 0  # the step before which vLLM's own cache was last empty
        # Blocks are saved before vLLM frees them: a chunk's all go as soon as it is complete.
        reaches = (1 if g.kind.name == "chunked" else g.kind.reach or _SAVE_EVERY for g in groups)
        self._save_every = min(_SAVE_EVERY, *reaches)

    @property
    def busy(self) -> bool:
        """Whether a worker has yet to report a save, or routers are yet to hear of one."""
        return bool(self.holds or (self.events and self.events.pending))

    def match(self, request: Any, start: int) -> int | None:
        """The stored tokens after vLLM's own `start`, or None if it must ask again."""
        progress = self._requests.get(request.request_id) or self._track(request)
        if not self._ranks.known() or not progress.keys.ready:
            return None
        progress.start = start
        if progress.load_failed:
            return 0
        # The last token is computed, for its logits. The block that it completes is worth a load,
        # unless vLLM has all the others.
        usable = request.num_tokens - 1
        whole = self._resumes_anywhere and start + self._hashing.block_tokens <= usable
        chain = progress.keys.chain(usable + whole, self._ranks.revision)
        if not chain:
            return 0
        now = time.monotonic()
        if progress.lookup is None or now > (progress.expires or now):
            progress.lookup, progress.expires = self._ranks.ask(chain), None
        if (hit := progress.lookup.hit(start)) is None:
            return None
        progress.expires = progress.expires or now + _ANSWER_LIFE
        progress.saved = progress.lookup.hit() or 0
        return min(hit, usable) - start

    def admit(self, request: Any, tokens: int) -> None:
        """vLLM has given the request blocks, and wants `tokens` tokens loaded into them."""
        if self.holds.emptied:
            self._oldest_block, self.holds.emptied = self._step.number, False
        if (progress := self._requests.get(request.request_id)) is None:
            return
        progress.lookup = None
        if not request.num_computed_tokens:  # otherwise a load is over, and it now starts to run
            progress.since, progress.loaded = self._step.number, 0 if progress.start else tokens
        if tokens:
            start, stop = progress.start, progress.start + tokens
            progress.offered = range(start, stop)
            stop += -stop % self._hashing.block_tokens
            chain = progress.keys.chain(stop, self._ranks.revision)
            tables = self._tables(request, start, stop)
            id_, adapter = request.request_id, progress.keys.adapter
            self._step.loads.append(Load(id_, chain, tables, adapter, self._step.number, start))

    def plan(self, scheduled: dict[str, int], snapshots: dict[str, Snapshots]) -> Step:
        """The coming step, in which vLLM computes the `scheduled` tokens of each request."""
        for request_id, tokens in scheduled.items():
            if progress := self._requests.get(request_id):
                self._advance(progress, tokens, snapshots.get(request_id, ()))
        # Under async scheduling, a state can be offered in a step that skips its request.
        for request_id in snapshots.keys() - scheduled.keys():
            if (progress := self._requests.get(request_id)) and progress.loaded is None:
                self._save(progress, progress.request.num_computed_tokens, snapshots[request_id])
        step, self._step = self._step, Step(self._step.number + 1)
        step.idle = not scheduled and not any(
            progress.request.status.name == "RUNNING" for progress in self._requests.values()
        )
        self._ranks.fill(step)
        return step

    def receive(self, report: Report) -> None:
        self._ranks.receive(report)
        for number in report.saved:
            self.holds.copied(number)
            if self.events:
                self.events.saved(number)
        for request_id in report.failed:
            if progress := self._requests.get(request_id):
                progress.load_failed, progress.saved = True, 0
        if report.weights_changed:
            self._forget_weights(was_exposed=False)

    def finish(self, request: Any) -> None:
        progress = self._requests.pop(request.request_id, None)
        if progress and progress.loaded is None:
            if self.events:  # it may have been a whole hit, which saves nothing
                chain = progress.keys.chain(request.num_tokens, self._ranks.revision)
                self.events.watch(request, chain)
            self._save(progress, request.num_computed_tokens - request.num_in_flight_tokens)

    def reset(self) -> None:
        """vLLM is about to replace its weights, or to sleep. Stored entries stay as they are."""
        while self._step.saves:  # their blocks may not survive until the next step
            self.holds.release(self._step.saves.popitem()[0])
        self.doubt_weights()

    def doubt_weights(self) -> None:
        """Nothing more is loaded or saved until every rank has read its weights again."""
        self._forget_weights(was_exposed=True)

    def close(self) -> None:
        if self.events:
            self.events.close()
        self._ranks.close()
        self._hasher.stop(timeout=0)

    def _track(self, request: Any) -> _Progress:
        content, size = None, self._hashing.block_tokens
        if has_content(request):
            content = self._hasher.submit(content_of, request, size, self._store.settings.dir)
        progress = _Progress(request, RequestKeys(request, self._hashing, content))
        self._requests[request.request_id] = progress
        return progress

    def _forget_weights(self, *, was_exposed: bool) -> None:
        self._ranks.forget(was_exposed=was_exposed)
        for progress in self._requests.values():
            progress.lookup, progress.saved = None, 0

    def _advance(self, progress: _Progress, tokens: int, snapshots: Snapshots) -> None:
        request = progress.request
        before = request.num_computed_tokens
        prefill = before < request.num_prompt_tokens
        if not progress.counted:
            progress.counted = True
            self.meter.started(request, progress.keys, progress.offered, self._ranks)
        if progress.loaded is not None:
            if before > progress.loaded:
                progress.since = self._oldest_block
            progress.loaded, prefill = None, True
        last = request.num_tokens + 1 >= request.num_prompt_tokens + request.max_tokens
        if prefill or last or snapshots or before + tokens - progress.saved >= self._save_every:
            self._save(progress, before + tokens, snapshots)

    def _save(self, progress: _Progress, computed: int, snapshots: Snapshots = ()) -> None:
        """Saves what is new in the first `computed` tokens, once the coming step has run."""
        # A chain of MTP modules rewrites its last positions.
        final = min(computed - max(self._hashing.lookahead - 1, 0), progress.keys.known_tokens)
        stop = max(final, 0) // self._hashing.block_tokens * self._hashing.block_tokens
        if not self._saves or (stop <= progress.saved and not snapshots) or not self._ranks.known():
            return
        start = min([progress.saved, *(tokens - 1 for *_, tokens in snapshots)])
        tables = self._tables(progress.request, start, stop)
        for group, table in zip(self._groups, tables, strict=True):
            if group.kind == Kind.state():
                # Any other block holds running state, which the next step overwrites.
                offered = [id_ for _, id_, tokens in snapshots if tokens % group.block_tokens == 0]
                table[~np.isin(table, offered)] = NO_BLOCK
        progress.saved = max(progress.saved, stop)
        if block_ids := [id_ for table in tables for id_ in table[table != NO_BLOCK].tolist()]:
            number = next(self._save_numbers)
            self.holds.take(number, block_ids)
            chain = progress.keys.chain(stop, self._ranks.revision)
            if self.events:
                self.events.watch(progress.request, chain, number)
            id_, adapter = progress.request.request_id, progress.keys.adapter
            self._step.saves[number] = Job(id_, chain, tables, adapter, progress.since)

    def _tables(self, request: Any, start: int, stop: int) -> list[Ints]:
        """For each group, the request's blocks that end after the token `start`, up to `stop`."""
        owned, tables = self._manager.get_blocks(request.request_id).blocks, []
        for group in self._groups:
            first, count = start // group.block_tokens, stop // group.block_tokens
            blocks = owned[group.index_in_vllm][first:count]
            table = np.full(count, NO_BLOCK)
            table[first:][: len(blocks)] = [NO_BLOCK if b.is_null else b.block_id for b in blocks]
            tables.append(table)
        return tables
