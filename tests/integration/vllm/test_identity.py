"""vLLM's own lists of settings, variables and inputs, against the key."""

import copy
import dataclasses
import inspect
import math
import os
import platform
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import vllm
from vllm.config import MultiModalConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.v1.request import Request

from kvkeep import Model
from kvkeep.engines.vllm import identity
from kvkeep.engines.vllm.incidental import INCIDENTAL
from kvkeep.identity.digest import digest
from tests.integration.vllm import rig
from tests.integration.vllm.models import adapter, eagle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def config(llama):
    return rig.configure(llama)


def leaves(config):
    """Each setting, as the object that has it and its name."""
    for name in (field.name for field in dataclasses.fields(config)):
        value = getattr(config, name, None)
        nested = dataclasses.is_dataclass(value) and type(value).__module__.startswith(
            "vllm.config."
        )
        if nested and not INCIDENTAL.has(type(config).__name__, name):
            yield from leaves(value)
        else:
            yield config, name


def test_each_of_vllms_settings_is_in_the_key_unless_it_is_listed_as_incidental(llama, tmp_path):
    draft = {"method": "eagle", "model": str(eagle(tmp_path)), "num_speculative_tokens": 2}
    config = rig.configure(llama, speculative_config=draft, enable_lora=True)
    config.model_config.multimodal_config = MultiModalConfig()
    counted, before = set(), key_of(config)
    for holder, name in [*leaves(config), *leaves(config.lora_config)]:
        if name not in ("hf_config", "compilation_config", "device_config", "lora_config"):
            with patch.dict(vars(holder), {name: "another value"}):
                moved = key_of(config) != before
            assert moved != INCIDENTAL.has(type(holder).__name__, name), name
            counted |= {name} if moved else set()
    assert counted >= {
        *("dtype", "quantization", "disable_sliding_window", "model_impl", "convert", "worker_cls"),
        *("cache_dtype", "mamba_ssm_cache_dtype", "kv_sharing_fast_prefill", "use_non_causal"),
        *("moe_backend", "linear_backend", "enable_stochastic_rounding", "ignore_patterns"),
        *("mm_processor_kwargs", "mm_encoder_fp8_scale_path", "video_pruning_rate"),
        *("num_speculative_tokens", "lora_dtype", "additional_config", "diffusion_config"),
    }


def key_of(config):
    return digest(identity.settings_of(config), identity.adapter_settings(config))


def test_a_setting_of_a_later_vllm_is_in_the_key(config):
    config, later = copy.copy(config), dataclasses.make_dataclass("CacheConfig", ["novelty"])
    later.__module__ = "vllm.config.cache"
    keys = set()
    for value in (1, 2, object()):
        config.cache_config = later(value)
        keys.add(key_of(config))
    assert len(keys) == 3


def test_each_of_vllms_variables_is_in_the_key_unless_it_is_listed_as_incidental(config):
    counted, before = set(), key_of(config)
    for name in [*vllm.envs.environment_variables, "VLLM_OF_A_LATER_VERSION", "VLLM_FP4_CACHE"]:
        with patch.dict(os.environ, {name: "another value"}):
            counted |= {name.removeprefix("VLLM_")} if key_of(config) != before else set()
    assert counted >= {
        *("SSM_CONV_STATE_LAYOUT", "ROCM_SHUFFLE_KV_CACHE_LAYOUT", "MARLIN_INPUT_DTYPE", "PLUGINS"),
        *("FLOAT32_MATMUL_PRECISION", "ROCM_QUICK_REDUCE_QUANTIZATION", "OF_A_LATER_VERSION"),
        "FP4_CACHE",
    }
    assert not counted & {"PROCESS_NAME_PREFIX", "SYSTEM_START_DATE", "TUNED_CONFIG_FOLDER"}
    assert not counted & {"API_KEY", "PORT", "HOST_IP", "DP_RANK", "OBJECT_STORAGE_SHM_BUFFER_NAME"}


def test_what_vllm_resolves_outside_its_settings_is_in_the_key(llama, monkeypatch):
    config = rig.configure(llama)
    layer = SimpleNamespace(_k_scale=torch.ones(()), _v_scale=torch.ones(()))
    config.compilation_config.static_forward_context["layer"] = layer
    changes = [
        lambda: layer._k_scale.mul_(2),
        lambda: layer._v_scale.mul_(2),
        lambda: setattr(layer, "get_attn_backend", lambda: SimpleNamespace),
        lambda: monkeypatch.setattr(vllm, "__version__", "another"),
        lambda: monkeypatch.setattr(identity.transformers, "__version__", "another"),
        lambda: monkeypatch.setattr(platform, "machine", lambda: "another"),
        lambda: setattr(config.device_config, "device_type", "cuda"),
        lambda: config.model_config.hf_config.rope_parameters.update(rope_type="dynamic"),
        lambda: setattr(config.model_config, "max_model_len", 512),
    ]
    for number, change in enumerate(changes):
        before = key_of(config)
        change()
        assert key_of(config) != before, number


def test_the_name_the_weights_the_shard_and_the_settings_make_the_model(config, monkeypatch):
    for number, group in enumerate(("tp", "pp", "pcp"), 1):
        place = SimpleNamespace(rank_in_group=number, world_size=number + 3)
        monkeypatch.setattr(identity, f"get_{group}_group", lambda place=place: place)
    others = {"pp_rank": 2, "pp_size": 5, "cp_rank": 3, "cp_size": 6}
    assert identity.model_of(config, "weights") == Model(
        config.model_config.model, "weights", 1, 4, **others, config=identity.settings_of(config)
    )


def test_a_hub_model_is_the_same_offline(monkeypatch):
    online = rig.configure(SMOL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    offline = rig.configure(SMOL)
    assert "/snapshots/" in offline.model_config.model
    assert identity.name_of(offline) == identity.name_of(online) == SMOL
    assert key_of(offline) == key_of(online)


def test_weights_that_a_model_takes_from_other_files_are_in_the_key(config, tmp_path):
    tower = torch.nn.Module()
    source = DefaultModelLoader.Source(str(tmp_path), None, subfolder="tower")
    tower.secondary_weights = [source]
    worker = SimpleNamespace(vllm_config=config, get_model=lambda: torch.nn.Sequential(tower))
    digests = set()
    for seed in range(2):
        adapter(tmp_path / "tower", seed)
        digests.add(identity.files_digest(worker, tmp_path / "memos", math.inf))
    assert len(digests - {None}) == 2


def test_every_input_of_a_request_has_been_considered():
    in_the_key = {"prompt_token_ids", "prompt_embeds", "prompt_is_token_ids", "mm_features"}
    in_the_key |= {"lora_request", "cache_salt"}
    may_turn_caching_off = {"resumable", "pooling_params"}
    no_bearing = {
        *("request_id", "sampling_params", "client_index", "arrival_time", "priority", "kv_hints"),
        *("trace_headers", "block_hasher", "session_id", "abort_immediately", "reasoning_ended"),
        "reasoning_parser_kwargs",
    }
    inputs = set(inspect.signature(Request).parameters)
    assert inputs == in_the_key | may_turn_caching_off | no_bearing


@pytest.mark.parametrize(
    "options",
    [
        {"enforce_eager": True, "optimization_level": 0},
        {"max_model_len": 512, "max_num_seqs": 8, "max_num_batched_tokens": 128, "seed": 1},
        {"gpu_memory_utilization": 0.5, "served_model_name": "x", "async_scheduling": False},
        {"disable_hybrid_kv_cache_manager": True},  # as other connectors ask
        {"data_parallel_size": 2, "master_port": 1},
    ],
    ids=str,
)
def test_replicas_that_are_tuned_differently_share_kv(config, llama, options):
    assert identity.settings_of(rig.configure(llama, **options)) == identity.settings_of(config)
