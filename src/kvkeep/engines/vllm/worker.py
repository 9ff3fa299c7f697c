"""A worker's side: moves the blocks that the scheduler names."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import torch

from kvkeep.cache.job import Blocks
from kvkeep.engines.hooks import wrap
from kvkeep.engines.outcome import tokens_moved
from kvkeep.engines.vllm.lookups import Probe, fitted, lookup_threads, place_of
from kvkeep.engines.vllm.messages import Job, LayerGroup, Load, Report, Shard, Step
from kvkeep.engines.vllm.weights import Adapters, Weights
from kvkeep.identity.model import Model
from kvkeep.layout.pages import Pages
from kvkeep.store import Store
from kvkeep.transfer.choice import mover_for

_IDLE_WAIT = 0.01  # seconds; also the most that a new request waits behind a transfer
_FREES_KV_MEMORY = ("sleep", "discard", "reload_weights", "start_weight_update")


def pages_of(tensors: Mapping[str, torch.Tensor], group: LayerGroup, blocks: int) -> Pages | None:
    # An attention kernel may split each of the scheduler's blocks into several of its own.
    layers = {name: torch.unflatten(tensors[name], 0, (blocks, -1)) for name in group.layers}
    return Pages(layers) if layers else None


class Worker:
    def __init__(
        self,
        store: Store,
        engine: Any,
        model: Model,
        groups: Sequence[tuple[LayerGroup, Pages | None]],
        files_digest: Callable[[float], str | None],
    ) -> None:
        """`engine` is vLLM's own worker."""
        self._store, self._model, self._rank = store, model, engine.rank
        own = [(index, group, pages) for index, (group, pages) in enumerate(groups) if pages]
        self._movers = [(index, mover_for(pages), g.replicated) for index, g, pages in own]
        self._layout = [p.group(g.kind, g.block_tokens, replicated=g.replicated) for _, g, p in own]
        self._cache = store.open(model, self._layout) if own else None

        self._step, self._report, self._introduced_at = Step(0), Report(), 0
        self._loads: dict[str, tuple[Load, Future[int]]] = {}
        self._unstarted: dict[int, Job] = {}
        self._saves: dict[int, Future[int]] = {}
        self._probes: dict[int, Probe] = {}
        self._prober = lookup_threads(store)

        self._weights = Weights(engine, str(model.weights), files_digest, self._next_step)
        loras = getattr(engine.model_runner, "lora_manager", None)
        self._adapters = Adapters(loras, store.settings.dir, self._next_step)
        wrap(engine, _FREES_KV_MEMORY, self._after_transfers)

    def begin(self, step: Step) -> None:
        """Call it once vLLM has zeroed the step's new blocks, and before its forward pass."""
        self.start_saves()  # the early stages of a pipeline can skip the end of a step
        self._step, self._unstarted = step, step.saves
        if step.introduce:
            weights = self._weights.fingerprint(step.number, was_exposed=step.was_exposed)
            shard = Shard(self._model, self._layout, place_of(self._store), weights)
            self._report.shards[self._rank], self._introduced_at = shard, step.number
        self._report.weights_changed = self._weights.changed_at > self._introduced_at
        if self._cache and self._rank in step.remote_ranks:
            for number, chain in step.lookups.items():
                self._probes[number] = Probe(self._prober, [self._cache], chain)
        for load in step.loads:
            self._loads[load.request] = load, self._start_load(load)

    def start_saves(self) -> bool:
        """Call it once the step's forward passes are queued. Returns whether there were any."""
        follows = self._rank in self._step.following_ranks
        saves, self._unstarted = self._unstarted, {}
        for number, save in saves.items():
            if self._cache and self._names_the_kv(save, computed=True):
                blocks = self._blocks(save, skip_replicated=follows)
                chain = fitted(save.chain, self._cache)
                self._saves[number] = self._cache.save(chain, blocks, request=save.request)
            else:
                self._saves[number] = _resolved(0)
        return bool(saves)

    def finished_loads(self) -> dict[str, tuple[Load, int]]:
        """By request, each load that is over, and the leading tokens that are valid after it."""
        if self._step.idle:
            loads = [moved for _, moved in self._loads.values()]
            wait(loads or self._saves.values(), _IDLE_WAIT, FIRST_COMPLETED)
        over = {}
        for request_id in [id_ for id_, (_, moved) in self._loads.items() if moved.done()]:
            load, moved = self._loads.pop(request_id)
            over[request_id] = load, (tokens := tokens_moved(moved) or load.start)
            if tokens < load.chain.tokens:
                self._report.failed.append(request_id)
        return over

    def report(self) -> Report:
        report, self._report = self._report, Report()
        for number in [number for number, moved in self._saves.items() if moved.done()]:
            tokens_moved(self._saves.pop(number))
            report.saved.append(number)
        for number, probe in list(self._probes.items()):
            if (masks := probe.poll()) is not None:
                report.stored.append((number, self._rank, masks))
                del self._probes[number]
        return report

    def close(self) -> None:
        self._prober.stop(timeout=0)

    def _next_step(self) -> int:
        return self._step.number + 1

    def _start_load(self, load: Load) -> Future[int]:
        if self._cache is None:
            return _resolved(load.chain.tokens)
        if not self._names_the_kv(load, computed=False):
            return _resolved(load.start)
        chain = fitted(load.chain, self._cache)
        return self._cache.load(chain, self._blocks(load), load.start, request=load.request)

    def _names_the_kv(self, job: Job, *, computed: bool) -> bool:
        """The scheduler learns of new weights a step late, and never sees an adapter's tensors."""
        return self._weights.changed_at <= min(job.since, self._introduced_at) and (
            job.adapter is None
            or self._adapters.unchanged(job.adapter, job.since, computed=computed)
        )

    def _blocks(self, job: Job, *, skip_replicated: bool = False) -> list[Blocks | None]:
        return [
            None if replicated and skip_replicated else Blocks(mover, job.tables[index])
            for index, mover, replicated in self._movers
        ]

    def _after_transfers(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        self.start_saves()
        wait([*self._saves.values(), *(moved for _, moved in self._loads.values())])
        return method(*args, **kwargs)


def _resolved(tokens: int) -> Future[int]:
    future: Future[int] = Future()
    future.set_result(tokens)
    return future
