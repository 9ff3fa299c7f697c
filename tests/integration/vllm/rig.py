"""vLLM's real scheduler, block manager and KV tensors, with the connector, around a toy model.

It runs what vLLM's CPU build cannot: async scheduling, CUDA's layouts, MLA, pipelines. The toy
model's KV for a token is a hash of the prefix, the layer, the rank and the weights, and each step
checks all the KV that it attends to.
"""

import copy
import itertools
import pickle
import random
import time
from collections import deque
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker import kv_connector_model_runner_mixin as runner
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import WorkerBase

from kvkeep.engines.vllm import identity
from tests.integration.vllm.models import VOCABULARY

BLOCK = 16
_HEADS = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16}
FULL = kv.FullAttentionSpec(**_HEADS)
WINDOW = kv.SlidingWindowSpec(**_HEADS, sliding_window=40)
CHUNKED = kv.ChunkedLocalAttentionSpec(**_HEADS, attention_chunk_size=64)
MLA = kv.MLAAttentionSpec(**_HEADS | {"num_kv_heads": 1, "head_size": 32}, max_tp_shards=1)
STATE = kv.MambaSpec(
    BLOCK, ((96,),), (torch.float32,), FULL.page_size_bytes, mamba_cache_mode="align"
)
CONNECTOR = {
    "kv_connector": "KVKeepConnector",
    "kv_connector_module_path": "kvkeep.engines.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}


def configure(model, connector=(), **options):
    defaults = {"max_model_len": 1024, "max_num_batched_tokens": 256, "max_num_seqs": 16}
    transfer = KVTransferConfig(**CONNECTOR | dict(connector))
    arguments = EngineArgs(
        str(model), skip_tokenizer_init=True, kv_transfer_config=transfer, **defaults | options
    )
    return arguments.create_engine_config()


def prefix_hashes(tokens):
    return list(itertools.accumulate(tokens, lambda h, t: (h * 1_000_003 + t) % (2**61 - 1)))


class Rank(WorkerBase):
    def __init__(self, config, kv_config, rank, kernel_block):
        self.vllm_config, self.rank, self.kv_config = config, rank, kv_config
        self.model, self.model_runner = torch.nn.Linear(1, 1, bias=False), None
        self.model.weight.data.fill_(1)
        parallel, layout = (
            config.parallel_config,
            config.cache_config.get_resolved_kv_cache_layout(),
        )
        self.tp_rank = rank % parallel.tensor_parallel_size
        stage = rank // parallel.tensor_parallel_size
        sizes = kernel_block and [kernel_block] * len(kv_config.kv_cache_groups)
        self.tensors = allocate_kv_cache(kv_config, torch.device("cpu"), layout, sizes)
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_config
        )
        with patch.multiple(
            identity,
            get_tp_group=lambda: _group(self.tp_rank, parallel.tensor_parallel_size),
            get_pp_group=lambda: _group(stage, parallel.pipeline_parallel_size),
            get_pcp_group=lambda: _group(0, 1),
        ):
            self.connector.register_kv_caches(self.tensors)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def update_weights(self, value):
        self.model.weight.data.fill_(value)

    def sleep(self):
        for tensor in self.tensors.values():
            tensor.zero_()

    def execute(self, output, work):
        with (
            patch.multiple(
                runner, get_kv_transfer_group=lambda: self.connector, get_forward_context=dict
            ),
            runner.KVConnectorModelRunnerMixin._get_kv_connector_output(output) as transfers,
        ):
            for (tables, start, hashes), (index, group) in itertools.product(
                work, enumerate(self.kv_config.kv_cache_groups)
            ):
                for layer in group.layer_names:
                    self._attend(layer, group.kv_cache_spec, tables[index], start, hashes)
        return pickle.loads(pickle.dumps(transfers))

    def _attend(self, layer, spec, table, start, hashes):
        shard = 0 if isinstance(spec, kv.MLAAttentionSpec) else self.tp_rank
        salt = int(layer.split(".")[1]) + 100 * shard + 1000 * int(self.model.weight)
        values, table = torch.tensor(hashes) + salt, torch.tensor(table)
        words = self.tensors[layer].view(torch.int64).unflatten(0, (self.kv_config.num_blocks, -1))
        if isinstance(spec, kv.MambaSpec):
            assert not start or (words[table[(start - 1) // BLOCK]] == values[start - 1]).all()
            words[table[(len(values) - 1) // BLOCK]] = values[-1]
            return
        first = 0
        if isinstance(spec, kv.SlidingWindowSpec):
            first = max(start - spec.sliding_window + 1, 0)
        elif isinstance(spec, kv.ChunkedLocalAttentionSpec):
            first = start - start % spec.attention_chunk_size

        def cells(at):
            return (
                table[at // BLOCK],
                at % BLOCK // words.shape[3],
                slice(None),
                at % words.shape[3],
            )

        filled = values[:, None, None] + torch.arange(words.shape[2])[:, None]
        assert (words[cells(torch.arange(first, start))] == filled[first:start]).all(), "wrong KV"
        words[cells(torch.arange(start, len(values)))] = filled[start:]


class Engine:
    def __init__(
        self,
        config,
        layers=(FULL, FULL),
        *,
        blocks=200,
        tp=1,
        pp=1,
        overlap=False,
        layout="LBNHC",
        kernel_block=None,
        folders=(),
    ):
        """`folders` has a store for each rank, apart from the scheduler's."""
        self.config = config = copy.deepcopy(config)
        parallel, cache = config.parallel_config, config.cache_config
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size = tp, pp
        parallel.world_size, config.scheduler_config.async_scheduling = tp * pp, overlap
        cache.block_size, cache.num_gpu_blocks_override = BLOCK, blocks
        cache.kv_cache_layout, cache.mamba_cache_mode = (
            layout,
            "align" if STATE in layers else "none",
        )
        named = [(f"layers.{number}.attn", spec) for number, spec in enumerate(layers)]
        per_stage = len(named) // pp
        specs = [dict(named[rank // tp * per_stage :][:per_stage]) for rank in range(tp * pp)]
        kv_configs = kv_cache_utils.get_kv_cache_configs(config, specs, [1 << 30] * len(specs))
        cache.num_gpu_blocks = blocks

        self.ranks = []
        for rank, kv_config in enumerate(kv_configs):
            own = copy.deepcopy(config)
            if folders:
                own.kv_transfer_config.kv_connector_extra_config["dir"] = folders[rank]
            self.ranks.append(Rank(own, kv_config, rank, kernel_block))
        self.scheduler = (AsyncScheduler if overlap else Scheduler)(
            config,
            kv_cache_utils.generate_scheduler_kv_cache_config(kv_configs),
            StructuredOutputManager(config),
            BLOCK,
        )
        self._aggregator, self._in_flight = KVOutputAggregator(len(self.ranks)), deque()
        self._random, self._tokens = random.Random(0), {}
        self.computed = {}
        """By request, the tokens of KV that the model had to compute."""
        kv_cache_utils.init_none_hash(sha256)

    def add(self, prompt, tokens=1, sampling=(), **options):
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, **dict(sampling))
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        name = str(len(self._tokens))
        request = Request(name, list(prompt), params, None, block_hasher=hasher, **options)
        self._tokens[name], self.computed[name] = list(prompt), 0
        for _ in range(tokens + 8):
            self._tokens[name].append(prefix_hashes(self._tokens[name])[-1] % VOCABULARY)
        self.scheduler.add_request(request)
        return request

    def step(self):
        if self.scheduler.has_requests():
            output = self.scheduler.schedule()
            self._in_flight.append((output, self._execute(output)))
            if len(self._in_flight) < self.config.max_concurrent_batches:
                return
        if self._in_flight:
            output, result = self._in_flight.popleft()
            self.scheduler.update_from_output(output, result)
            if self.config.speculative_config:
                self._draft(result.req_ids)

    def drain(self):
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < deadline, "the engine never went idle"
            self.step()
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1, "blocks have leaked"

    def hit(self, prompt, *, reset=True, **options):
        """The prompt's tokens that were not computed, by default after emptying vLLM's cache."""
        assert not reset or self.scheduler.reset_prefix_cache()
        request = self.add(prompt, **options)
        self.drain()
        assert request.get_finished_reason().name == "LENGTH"
        return len(prompt) - self.computed[request.request_id]

    @property
    def store(self):
        return self.ranks[0].connector._store

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()
        self.scheduler.shutdown()

    def _execute(self, output):
        work, sampled = [], []
        for name, count in output.num_scheduled_tokens.items():
            request, truth = self.scheduler.requests[name], self._tokens[name]
            drafts, stop = (
                output.scheduled_spec_decode_tokens.get(name, []),
                request.num_computed_tokens,
            )
            known = stop - len(drafts)
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            work.append((tables, stop - count, prefix_hashes(truth[:known] + drafts)))
            self.computed[name] += count
            accepted = [*map(int.__eq__, drafts, truth[known:]), False].index(False)
            sampled.append([] if request.is_prefill_chunk else truth[known:][: accepted + 1])
        names = list(output.num_scheduled_tokens)
        indices = {name: index for index, name in enumerate(names)}
        results = []
        for rank in self.ranks:
            sent = copy.copy(output)
            sent.kv_connector_metadata = pickle.loads(pickle.dumps(output.kv_connector_metadata))
            transfers = rank.execute(sent, work)
            results.append(
                ModelRunnerOutput(names, indices, sampled, kv_connector_output=transfers)
            )
        return self._aggregator.aggregate(results)

    def _draft(self, names):
        """Three tokens for each request, a third of them wrong."""
        names = [name for name in names if name in self.scheduler.requests]
        truths = [self._tokens[n][self.scheduler.requests[n].num_tokens :][:3] for n in names]
        drafts = [[t + (self._random.random() < 1 / 3) for t in truth] for truth in truths]
        self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))


def _group(rank, size):
    return SimpleNamespace(rank_in_group=rank, world_size=size)
