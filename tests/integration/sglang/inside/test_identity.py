"""Whatever changes KV changes where it is kept."""

import fnmatch
import inspect
import json
import math
import os
import re
from array import array
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import sglang
import torch
from sglang.srt.environ import EnvField, envs
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers import io_struct as requests
from sglang.srt.managers.schedule_batch import Modality, MultimodalDataItem, Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.utils import TypeBasedDispatcher

from kvkeep.engines.sglang import identity, updates, weights
from kvkeep.engines.sglang.incidental import INCIDENTAL
from tests.integration.sglang.inside import parts

KEY = "a page"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Checkpoints that are older than every launch."""
    monkeypatch.setattr(weights, "_launched", lambda: math.inf)
    for name in ("model", "draft", "adapter"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights.safetensors").write_text(name)
    (tmp_path / "scales.json").write_text("[1.0]")
    return tmp_path


def relaunch(files, flags=None, pool=None, **config):
    updates.watch().run += "+"
    weights._checkpoint.cache_clear()
    weights._file.cache_clear()
    everything = {
        "model_path": str(files / "model"),
        "speculative_draft_model_path": str(files / "draft"),
        "lora_paths": [LoRARef(lora_name="a", lora_path=str(files / "adapter"))],
        "quantization_param_path": str(files / "scales.json"),
    }
    parts.launch(**everything | (flags or {}))
    host = parts.mha(**pool or {})
    return parts.backend(host, **{"tp_size": 2, "pp_size": 2, "attn_cp_size": 2} | config)


def store_a_page(storage):
    return storage.set(KEY, storage.mem_pool_host.get_dummy_flat_data_page())


def test_flags_with_no_bearing_on_kv_keep_the_hits(files):
    assert store_a_page(relaunch(files))
    flags = {
        "port": 1,
        "random_seed": 2,
        "max_total_tokens": 3,
        "base_gpu_id": 4,
        "api_key": "5",
        "load_format": "safetensors",
    }
    assert relaunch(files, flags | {"weight_loader_disable_mmap": True}).exists(KEY)


@pytest.mark.parametrize(
    "change",
    [
        {"model_name": "another"},
        *({name: 1} for name in ("tp_rank", "pp_rank", "attn_cp_rank")),
        *({name: 4} for name in ("tp_size", "pp_size", "attn_cp_size")),
        {"pool": {"dtype": torch.float16}},
        {"pool": {"layout": "page_first_direct"}},
        {"pool": {"start_layer": 3, "end_layer": 6}},
        {"pool": {"page": 8}},
        {"flags": {"json_model_override_args": json.dumps({"rope_theta": 5e5})}},
        {"flags": {"quantization": "fp8"}},
        {"flags": {"attention_backend": "triton"}},
        {"flags": {"mamba_ssm_dtype": "float16"}},
        {"flags": {"speculative_algorithm": "EAGLE3"}},
        {"flags": {"speculative_draft_kv_cache_dtype": "fp8_e5m2"}},
        {"flags": {"weight_version": "2"}},
        {"flags": {"forward_hooks": [{"hook_factory": "steering:add"}]}},
    ],
    ids=str,
)
def test_another_setting_misses(files, change):
    assert store_a_page(relaunch(files))
    assert not relaunch(files, **change).exists(KEY)


def test_each_of_sglangs_flags_is_in_the_key_unless_it_is_listed_as_incidental(files):
    def settings(bag):
        yield from ((bag, name) for name in bag._fields)
        for inner in bag._subs.values():
            yield from settings(inner)

    relaunch(files)
    counted, before = set(), identity._flags()
    for group, top in get_context()._config_bags.items():
        for bag, name in [*settings(top), (top, "of_a_later_version")]:
            with patch.dict(bag._fields, {name: "another value"}):
                moved = identity._flags() != before
            assert moved != INCIDENTAL.has(group, name), name
            counted |= {name} if moved else set()
        names = [name for _, name in settings(top)]
        assert all(fnmatch.filter(names, pattern) for pattern in INCIDENTAL.patterns[group])
    assert counted >= {
        *("dtype", "kv_cache_dtype", "context_length", "is_embedding", "dllm_algorithm"),
        *("forward_hooks", "debug_tensor_dump_input_file", "enable_mis", "enable_tf32_matmul"),
        *("enable_quant_communications", "enable_w4a4_mxfp4_megamoe", "moe_runner_backend"),
        *("kt_max_deferred_experts_per_token", "dsa_prefill_backend", "hisparse_config"),
        *("mm_process_config", "enable_multi_layer_eagle", "experts_shared_outer_loras"),
        "of_a_later_version",
    }


def test_each_of_sglangs_variables_is_in_the_key_unless_it_is_listed_as_incidental(files):
    relaunch(files)
    declared = [name for name, field in vars(type(envs)).items() if isinstance(field, EnvField)]
    counted, before = set(), INCIDENTAL.other_variables("SGLANG_")
    for name in [*declared, "SGLANG_OF_A_LATER_VERSION"]:
        with patch.dict(os.environ, {name: "a secret"}):
            if INCIDENTAL.other_variables("SGLANG_") != before:
                counted.add(name.removeprefix("SGLANG_"))
    assert counted >= {
        *("USE_HND_KVCACHE", "MAMBA_CONV_DTYPE", "INT4_WEIGHT", "IMAGE_MAX_PIXELS", "PLUGINS"),
        *("SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR", "SIMULATE_UNIFORM_EXPERTS"),
        *("MINIMAX_M3_INDEX_TOPK_FREQ", "EXTERNAL_MODEL_PACKAGE", "OF_A_LATER_VERSION"),
    }
    assert not counted & {"ENABLE_TORCH_COMPILE", "USE_CUDA_IPC_TRANSPORT", "JIT_LOG_LEVEL"}
    assert not counted & {"PORT", "IS_FIRST_RANK_ON_NODE", "HICACHE_FILE_BACKEND_STORAGE_DIR"}


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("SGLANG_INT4_WEIGHT", "1"),
        lambda patch: patch.setattr(sglang, "__version__", "another"),
        lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    ],
    ids=["variable", "version", "rocm"],
)
def test_another_environment_misses(files, change, monkeypatch):
    assert store_a_page(relaunch(files))
    change(monkeypatch)
    assert not relaunch(files).exists(KEY)


def test_sglangs_page_keys_cover_the_adapter_the_tenant_the_image_and_a_drafts_next_token():
    def first_key(tokens=range(17), bigrams=False, **inputs):
        request = Req("id", "", array("q", tokens), SamplingParams(), **inputs)
        ids = request.origin_input_ids[: 16 + bigrams]
        key = RadixKey(ids, request.extra_key, is_bigram=bigrams, cache_salt=request.cache_salt)
        return get_storage_hash_str(key, page_size=16)[0]

    def placeholders(pixels):
        image = MultimodalDataItem(modality=Modality.IMAGE, feature=pixels)
        image.set_pad_value()
        return [image.pad_value] * 17

    keys = [
        first_key(),
        *(first_key(**{name: name}) for name in ("lora_id", "cache_salt", "extra_key")),
        *(first_key(placeholders(torch.full((3, 4), shade))) for shade in (0.0, 1.0)),
        *(first_key([*range(16), following], bigrams=True) for following in (1, 2)),
    ]
    assert len(set(keys)) == len(keys)


def test_every_request_to_the_scheduler_is_known_to_change_the_weights_or_not():
    source = inspect.getsource(Scheduler.init_request_dispatcher)
    names = set(re.findall(r"\w+Req(?:Input)?\b", source))
    changing = {name for name in names if not updates._LEAVES_WEIGHTS.fullmatch(name)}
    assert changing == {type(update).__name__ for update in UPDATES[:-1]}


def test_each_weight_version_of_a_run_has_its_own_pages(files):
    storage = relaunch(files, {"weight_version": "2"})
    assert store_a_page(storage)
    get_context().override("test", weight_version="3")
    assert not storage.exists(KEY)


def test_adapters_that_trade_names_miss(files):
    def serving(*names):
        paths = (str(files / folder) for folder in ("adapter", "draft"))
        adapters = [LoRARef(lora_name=n, lora_path=p) for n, p in zip(names, paths, strict=True)]
        return relaunch(files, {"lora_paths": adapters})

    assert store_a_page(serving("a", "b"))
    assert serving("a", "b").exists(KEY)
    assert not serving("b", "a").exists(KEY)


def test_mla_is_not_shared_between_ranks_of_decode_context_parallelism():
    shard = {"is_mla_model": True, "tp_size": 4, "dcp_size": 2, "logical_page_size": 8}
    ranks = [parts.backend(parts.mla(), **shard, tp_rank=n, dcp_rank=n % 2) for n in range(3)]
    assert store_a_page(ranks[0])
    assert [rank.exists(KEY) for rank in ranks] == [True, False, True]


def test_the_two_kinds_of_fp8_miss_though_both_pools_hold_bytes(files):
    def with_kv(flag, dtype):
        return relaunch(files, {"kv_cache_dtype": flag}, {"dtype": dtype})

    assert store_a_page(with_kv("fp8_e4m3", torch.float8_e4m3fn))
    assert with_kv("fp8_e4m3", torch.float8_e4m3fn).exists(KEY)
    assert not with_kv("fp8_e5m2", torch.float8_e5m2).exists(KEY)


@pytest.mark.parametrize("name", ["model/*", "draft/*", "adapter/*", "scales.json"])
def test_new_contents_at_an_old_path_miss(files, name):
    assert store_a_page(relaunch(files))
    next(files.glob(name)).write_text("retrained")
    assert not relaunch(files).exists(KEY)


@pytest.mark.parametrize(
    "flags",
    [
        {"load_format": "dummy"},
        {"load_format": "remote_instance"},
        {"speculative_draft_load_format": "dummy"},
        {"model_path": "s3://bucket/model"},
    ],
    ids=str,
)
def test_weights_that_no_file_vouches_for_hit_only_in_their_own_run(files, flags, caplog):
    storage = relaunch(files, flags)
    assert store_a_page(storage)
    assert storage.exists(KEY)
    assert "not identified" in caplog.text
    assert not relaunch(files, flags).exists(KEY)
    assert not relaunch(files).exists(KEY)


def test_files_written_after_the_launch_vouch_for_nothing(files, monkeypatch):
    monkeypatch.setattr(weights, "_launched", lambda: 0)
    assert store_a_page(relaunch(files))
    assert not relaunch(files).exists(KEY)


def send(request):
    """Through the kind of dispatcher that the scheduler has."""
    TypeBasedDispatcher([(object, lambda _: SimpleNamespace(success=True))])(request)


UPDATES = [
    requests.UpdateWeightFromDiskReqInput(model_path="dummy"),
    requests.UpdateWeightsFromTensorReqInput(serialized_named_tensors=[]),
    requests.UpdateWeightsFromDistributedReqInput(names=[], dtypes=[], shapes=[]),
    requests.UpdateWeightsFromIPCReqInput(zmq_handles={}),
    requests.BeginWeightUpdateReqInput(),
    requests.EndWeightUpdateReqInput(),
    requests.ReleaseMemoryOccupationReqInput(),
    requests.CheckWeightsReqInput(action="reset_tensors"),
    requests.RpcReqInput(method="of_a_plugin"),
    requests.DumperControlReqInput(method="configure", body={}),
    type("OfALaterVersionReqInput", (), {})(),
]


@pytest.mark.parametrize("update", UPDATES, ids=lambda update: type(update).__name__)
def test_writes_from_before_an_update_are_refused_until_sglang_flushes(update):
    rig, stored, queued = parts.rig(4), parts.keys(4), parts.keys(4)
    send(requests.ContinueGenerationReqInput())
    assert rig.set(stored)
    send(update)
    assert not rig.set(queued)
    assert rig.exists(stored) == rig.get(stored) == 0

    rig.controller.reset()
    assert rig.exists(stored) == rig.exists(queued) == 0
    assert rig.set(queued)
    assert rig.get(queued) == 4


def test_an_update_right_after_a_flush_needs_no_second_one():
    rig, keys = parts.rig(4), parts.keys(4)
    send(requests.ContinueGenerationReqInput())
    assert rig.set(keys)
    rig.controller.reset()
    send(UPDATES[1])
    assert rig.exists(keys) == 0
    assert rig.set(keys)


def test_requests_that_leave_the_weights_alone_keep_the_hits():
    rig, keys = parts.rig(4), parts.keys(4)
    assert rig.set(keys)
    send(requests.CheckWeightsReqInput())
    send(requests.RpcReqInput(method="save_sharded_model"))
    send(requests.ReleaseMemoryOccupationReqInput(tags=["kv_cache"]))
    send(requests.DestroyWeightsUpdateGroupReqInput())
    assert rig.exists(keys) == 4
