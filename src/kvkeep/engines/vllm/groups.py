"""vLLM's KV cache groups, as kvkeep's kinds."""

from collections.abc import Collection
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP
from vllm.v1 import kv_cache_interface
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvkeep.engines.vllm.messages import LayerGroup
from kvkeep.layout.groups import Kind


class _Described(NamedTuple):
    """A group, in terms that every supported version of vLLM can fill in."""

    manager: str
    policy: Any
    """Has the manager's parameters as attributes."""
    blocks: Any
    """Has `block_size` and `dcp_sharded`."""
    specs: Collection[Any]


def layer_groups(config: VllmConfig, kv_cache: KVCacheConfig) -> list[LayerGroup]:
    """The groups that a prefix hit needs. Raises ValueError if their KV cannot be reused."""
    if config.model_config.is_diffusion or not kv_cache.prefix_cacheable_group_ids:
        raise ValueError("kvkeep: this model has no KV that a later prompt could reuse")
    groups = []
    for index in kv_cache.prefix_cacheable_group_ids:
        group = kv_cache.kv_cache_groups[index]
        described = _describe(group)
        _check_prefix_caching(config, described)
        sharded = described.blocks.dcp_sharded
        shards = config.parallel_config.decode_context_parallel_size if sharded else 1
        groups.append(
            LayerGroup(
                index,
                _kind(described),
                block_tokens=described.blocks.block_size * shards,
                layers=tuple(group.layer_names),
                replicated=shards == 1 and all(map(_is_replicated, described.specs)),
            )
        )
    return groups


def _describe(group: Any) -> _Described:
    if manager := getattr(group, "manager_config", None):
        specs = group.kv_cache_specs.values()
        return _Described(manager.manager_cls.__name__, manager.params, group, specs)
    # In vLLM 0.32, a layer's spec holds its policy too.
    specs = list(kv_cache_interface.iter_layer_specs(group.kv_cache_spec))
    manager = kv_cache_interface.KVCacheSpecRegistry.get_manager_class(specs[0], group.role)
    return _Described(manager.__name__, specs[0], specs[0], specs)


def _kind(group: _Described) -> Kind:
    # By exact class: a subclass may keep other blocks, or KV that depends on more than the prefix.
    match group.manager:
        case "FullAttentionManager" | "SinkFullAttentionManager":
            return Kind.full()
        case "SlidingWindowManager":
            return Kind.window(group.policy.sliding_window + group.policy.extra_retained_tokens)
        case "MambaManager":
            return Kind.state()
        case "ChunkedLocalAttentionManager":
            return Kind.chunked(group.policy.attention_chunk_size)
    raise ValueError(f"kvkeep cannot keep the KV of layers under vLLM's {group.manager}")


def _is_replicated(spec: Any) -> bool:
    return getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)


def _check_prefix_caching(config: VllmConfig, group: _Described) -> None:
    """vLLM turns its prefix cache off where reuse is wrong, and leaves no trace of who did."""
    model = config.model_config
    plain = (
        model.runner_type == "generate"
        and model.is_prefix_caching_supported
        and not (model.use_mla or model.is_multimodal_model)
        and model.architecture not in MODELS_CONFIG_MAP
        and group.manager != "MambaManager"
        and not any(getattr(spec, "non_causal", False) for spec in group.specs)
    )
    if not plain and not config.cache_config.enable_prefix_caching:
        raise ValueError(
            "kvkeep: this model needs --enable-prefix-caching; "
            "if vLLM turns that off by itself, the model's KV cannot be reused"
        )
