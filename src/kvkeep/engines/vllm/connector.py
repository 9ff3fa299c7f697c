"""vLLM's connector interface, translated for the scheduler's side and the workers'."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvkeep.engines.hooks import wrap
from kvkeep.engines.vllm import identity
from kvkeep.engines.vllm.groups import layer_groups
from kvkeep.engines.vllm.internals import caller, callers, survive_module_scan
from kvkeep.engines.vllm.keys import Hashing
from kvkeep.engines.vllm.messages import Report, Step
from kvkeep.engines.vllm.metrics import Meter, export
from kvkeep.engines.vllm.scheduler import Scheduler
from kvkeep.engines.vllm.worker import Worker, pages_of
from kvkeep.layout.groups import Kind
from kvkeep.settings import Settings, as_typed
from kvkeep.store import Store

log = logging.getLogger("kvkeep")

KVConnectorMetadata.register(Step)
KVConnectorWorkerMetadata.register(Report)


class KVKeepConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Takes the arguments of `kvkeep.Store` from `kv_connector_extra_config`."""

    requires_kv_delivery = False  # a dropped save is only a later miss

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log.parent = logging.getLogger("vllm")  # for its level, format and destination
        self._scheduler: Scheduler | None = None
        self._worker: Worker | None = None
        self._store: Store | None = None
        self._invalid_blocks: set[int] = set()
        settings = _settings_in(vllm_config)
        if Settings.resolve(**settings).disable:
            log.info("kvkeep: disabled")
            return
        parallel = vllm_config.parallel_config
        if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
            raise ValueError(
                "kvkeep: under external_launcher each rank has a scheduler of its own, and they "
                "would disagree on hits: use --distributed-executor-backend mp or ray"
            )
        self._groups = layer_groups(vllm_config, kv_cache_config)
        # Only then can vLLM go on from any token of a load: from the first that failed, say.
        self._resumes_anywhere = (
            len(kv_cache_config.kv_cache_groups) == 1 and self._groups[0].kind == Kind.full()
        )
        if not self._kv_transfer_config.is_kv_producer:  # decode-only: recomputing is no option
            settings = {"wait": True} | settings
        self._store = Store(**settings)

    def shutdown(self) -> None:
        for part in (self._scheduler, self._worker, self._store):
            if part:
                part.close()

    @classmethod
    def build_prom_metrics(cls, vllm_config: VllmConfig, *_: object, **__: object) -> None:
        settings = Settings.resolve(**_settings_in(vllm_config))
        if not settings.disable:
            export(settings.dir)

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        if self._store:
            from vllm.v1.engine.core import EngineCore  # noqa: PLC0415 - it imports connectors

            config = self._vllm_config
            hashing = Hashing(
                math.gcd(*(group.block_tokens for group in self._groups)),
                config.num_prefill_lookahead_tokens,
                identity.adapter_settings(config),
            )
            record = partial(self._store.record, identity.name_of(config))
            self._scheduler = Scheduler(
                self._store,
                kv_cache_manager,
                self._groups,
                hashing,
                Meter(record, caller(SchedulerInterface)),
                ranks=config.parallel_config.world_size,
                saves=self._kv_transfer_config.is_kv_producer,
                resumes_anywhere=self._resumes_anywhere,
            )
            wrap(next(callers(EngineCore), None), ["collective_rpc"], self._run_on_workers)

    def _run_on_workers(self, rpc: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """The way of all the user's code to the workers, where it may write to their weights."""
        if self._scheduler:
            self._scheduler.doubt_weights()
        return rpc(*args, **kwargs)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: object) -> None:
        """It is another connector's. The base class would refuse it for a pipeline."""

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens) if self._scheduler else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        if not self._scheduler:
            return Step(0)
        self._scheduler.meter.planned(scheduler_output)
        snapshots = scheduler_output.kv_connector_block_state.boundary_state_offloads
        return self._scheduler.plan(scheduler_output.num_scheduled_tokens, snapshots)

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler and (report := connector_output.kv_connector_worker_meta):
            self._scheduler.receive(report)

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.finish(request)
        return False, None

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping."""
        return bool(self._scheduler and self._scheduler.busy)

    def take_events(self) -> list[Any]:
        events = self._scheduler and self._scheduler.events
        return events.take() if events else []

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler and self._scheduler.holds.will_free_blocks())

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset()
        return True

    # The workers' side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if not self._store:
            return
        from vllm.v1.worker.worker_base import WorkerBase  # noqa: PLC0415 - only workers need it

        engine = caller(WorkerBase)  # for the model, whose weights are part of every key
        config = engine.vllm_config  # under MultiConnector, this connector has only a copy
        if config.kv_transfer_config.kv_load_failure_policy != "recompute":
            raise ValueError(
                'kvkeep: add "kv_load_failure_policy": "recompute" at the top level of '
                "--kv-transfer-config, or an evicted or damaged entry would fail its request"
            )
        files_digest = partial(identity.files_digest, engine, self._store.settings.dir)
        model = identity.model_of(config, files_digest(identity.configured_at(config)))
        blocks = self._kv_cache_config.num_blocks
        groups = [(group, pages_of(kv_caches, group, blocks)) for group in self._groups]
        self._worker = Worker(self._store, engine, model, groups, files_digest)
        survive_module_scan()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin(connector_metadata)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Too late: vLLM calls it once the forward pass is queued, for which a load would wait."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(self, *args: object, **kwargs: object) -> None:
        """All layers are saved at once, which leaves CUDA graphs whole."""

    def wait_for_save(self) -> None:
        started = self._worker and self._worker.start_saves()
        if started and self._store and self._kv_transfer_config.kv_role == "kv_producer":
            self._store.flush()  # a decoder looks for the KV as soon as this step has answered

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        loads = self._worker.finished_loads() if self._worker else {}
        for request_id, (load, tokens) in loads.items():
            results.finished_recving.add(request_id)
            if self._resumes_anywhere:
                missing = load.tables[0][tokens // load.chain.block_tokens :]
                self._invalid_blocks.update(missing.tolist())
            elif tokens < load.chain.tokens:
                results.failed_recving.add(request_id)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid, self._invalid_blocks = self._invalid_blocks, set()
        return invalid

    def build_connector_worker_meta(self) -> Report | None:
        return (self._worker and self._worker.report()) or None


def _settings_in(config: VllmConfig) -> dict[str, Any]:
    return as_typed(config.kv_transfer_config.kv_connector_extra_config)
