"""All that decides the KV of given tokens, read afresh from a live model for each call."""

import enum
import threading
from collections.abc import Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig

from kvkeep.engines.transformers.reuse import UncacheableError
from kvkeep.identity.digest import digest
from kvkeep.identity.live_weights import LiveWeights
from kvkeep.identity.model import Model

# Where a model came from and how it is called, as opposed to what it computes.
_INCIDENTAL = frozenset(vars(nn.Module())) | {
    *("name_or_path", "_name_or_path", "_commit_hash", "architectures", "transformers_version"),
    *("generate", "prepare_inputs_for_generation", "generation_config", "peft_config"),
    *("_is_hf_initialized", "_output_capturing_hooks_installed", "_weight_conversions"),
    *("_compiled_call", "_last_compile_config", "_cache", "all_tied_weights_keys", "use_cache"),
    *("dtype", "rope_deltas", "_experts_implementation_internal"),  # set while loading or decoding
    "_attn_implementation_internal",  # which has a key of its own
}
_OBSERVERS = ("kvkeep.", "transformers.utils.output_capturing")
_SCALARS = frozenset({bool, int, float, str, type(None)})


class Identity:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weights = LiveWeights()
        self._lock = threading.Lock()

    def read(self) -> Model:
        _check_hooks("every module", vars(nn.modules.module), "_global")
        tensors: dict[str, torch.Tensor] = {}
        configs: dict[int, PreTrainedConfig] = {}
        modules = [_describe(name, m, tensors, configs) for name, m in self._model.named_modules()]
        devices = sorted({tensor.device.type for tensor in tensors.values()})
        with self._lock:
            weights = self._weights.digest(tensors)
        attention = [config._attn_implementation for config in configs.values()]
        # `explain` names the keys that differ, so what users change has a key of its own.
        config = {
            "engine": f"transformers {transformers.__version__}",
            "attention": attention[0] if len(set(attention)) == 1 else attention,
            "adapter": _active_adapters(self._model),
            "device": ", ".join(devices),
            "autocast": ", ".join(filter(None, map(_autocast, devices))) or None,
            "training": self._model.training,
            "model_config": digest(_plain(list(configs.values()))).hex(),
            "modules": digest(modules).hex(),
        }
        return Model(name_of(self._model), weights, config=config)


def name_of(model: nn.Module) -> str | None:
    """The hub name or path that the model was loaded by."""
    return str(getattr(model, "name_or_path", None) or "") or None


def _active_adapters(model: nn.Module) -> str | None:
    """Those of the first layer that PEFT has adapted. All else about them is in `_describe`."""
    layer: Any = next((m for m in model.modules() if "_active_adapter" in vars(m)), None)
    return None if layer is None or layer.disable_adapters else ", ".join(layer.active_adapters)


def _describe(
    name: str,
    module: nn.Module,
    tensors: dict[str, torch.Tensor],
    configs: dict[int, PreTrainedConfig],
) -> object:
    """A module's code and settings, such as an adapter's scaling. Collects what else it holds."""
    own = vars(module).copy()  # PEFT sets attributes during other threads' calls
    _check_hooks(name or "the model", own)
    # Accelerate replaces `forward` only to move tensors between devices.
    if "forward" in own and "_hf_hook" not in own:
        raise UncacheableError(f"the forward method of {name or 'the model'} was replaced")
    # It counts its calls, so even a probe would change what the draft computes.
    if type(module).__name__ == "_MapInputEmbedding":
        raise UncacheableError("the draft model samples for a target with another vocabulary")
    if module.training and _drops_out(module):
        raise UncacheableError("the model is in training mode: call model.eval()")
    settings: dict[str, object] = {"training": module.training}
    held = {key: value for key, value in own.items() if key not in _INCIDENTAL}
    for key, value in (module._parameters | module._buffers | held).items():
        if type(value) in _SCALARS:
            settings[key] = value
        elif isinstance(value, torch.Tensor):
            tensors[f"{name}.{key}"] = _readable(value)
        elif isinstance(value, PreTrainedConfig):
            configs[id(value)] = value
        else:
            settings[key] = _plain(value)
    return name, type(module).__qualname__, _plain(type(module).forward), settings


def _drops_out(module: nn.Module) -> bool:
    """Whether training mode makes this module random. Fresh models and adapters are in it."""
    rates = (
        value
        for key, value in (vars(module) | vars(getattr(module, "config", module))).items()
        if key == "p" or any(word in key for word in ("drop", "jitter", "noise", "checkpointing"))
    )
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)


def _check_hooks(owner: str, holder: Mapping[str, Any], prefix: str = "") -> None:
    for hooks in (holder[f"{prefix}_forward_pre_hooks"], holder[f"{prefix}_forward_hooks"]):
        for hook in list(hooks.values()):
            if not (getattr(hook, "__module__", None) or "").startswith(_OBSERVERS):
                raise UncacheableError(f"a forward hook on {owner} may change its output")


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise UncacheableError("some weights are offloaded, so they cannot be identified")
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_quantized or tensor.is_sparse:
        raise UncacheableError(
            f"packed or sharded weights ({type(tensor).__name__}) cannot be identified"
        )
    return tensor


def _plain(value: Any) -> object:
    """A setting as JSON."""
    match value:
        case bool() | int() | float() | str() | None:
            return value
        case FunctionType() | BuiltinFunctionType():
            return f"{value.__module__}.{value.__qualname__}"
        case PreTrainedConfig():
            return _plain({k: v for k, v in vars(value).items() if k not in _INCIDENTAL})
        case Mapping():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case set() | frozenset():
            return sorted(map(str, value))
        case torch.Tensor():
            return LiveWeights().digest({"": _readable(value)})
        case np.generic() | np.ndarray():
            return _plain(value.tolist())
        case partial():
            return _plain([value.func, value.args, value.keywords])
        case enum.Enum() | torch.dtype():
            return str(value)
    fields = getattr(value, "__dict__", {}).items()
    scalars = {k: v for k, v in fields if type(v) in _SCALARS and k not in _INCIDENTAL}
    return type(value).__qualname__, scalars


def _autocast(device: str) -> str | None:
    on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return f"{torch.get_autocast_dtype(device)} on {device}" if on else None
