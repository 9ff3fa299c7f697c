"""All that decides the KV of given tokens, read afresh from a live model for each call."""

import threading
import weakref
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import PreTrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvkeep.engines.transformers.identity.code import code_of, held_code
from kvkeep.engines.transformers.identity.values import (
    SCALARS,
    Values,
    name_in_code,
    readable,
    settings_of,
)
from kvkeep.engines.transformers.reuse import UncacheableError
from kvkeep.identity.digest import digest
from kvkeep.identity.live_weights import LiveWeights
from kvkeep.identity.model import Model

_OBSERVERS = ("kvkeep.", "transformers.utils.output_capturing")
_DECODES_WITH = {"batched_mm": "grouped_mm"}  # 5.19 switches experts on a GPU, after the prefill


class Identity:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weights = LiveWeights()
        self._tensors: dict[str, weakref.ref[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def read(self, *, thorough: bool = False) -> Model:
        """See `LiveWeights.digest` for `thorough`."""
        shared = nn.modules.module
        _check_hooks("every module", shared._global_forward_pre_hooks, shared._global_forward_hooks)
        _check_modes()
        tensors: dict[str, torch.Tensor] = {}
        configs: dict[int, PreTrainedConfig] = {}
        named = dict(self._model.named_modules())
        values = Values(named)
        modules = [_describe(name, m, values, tensors, configs) for name, m in named.items()]
        devices = sorted({device.type for device in {t.device for t in tensors.values()}})
        with self._lock:
            self._tensors = dict(zip(tensors, map(weakref.ref, tensors.values()), strict=True))
            weights = self._weights.digest(tensors, thorough=thorough)
        attention = [config._attn_implementation for config in configs.values()]
        kinds = dict.fromkeys(type(module) for module in named.values())
        code = [code_of(kind.forward, kind, values) for kind in kinds]
        code += [code_of(function, object, values) for function in _registered(configs.values())]
        # `explain` names the keys that differ, so what users change has a key of its own.
        config = {
            "engine": f"transformers {transformers.__version__}",
            "attention": attention[0] if len(set(attention)) == 1 else attention,
            "adapter": _active_adapters(named.values()),
            "device": ", ".join(devices),
            "autocast": ", ".join(filter(None, map(_autocast, devices))) or None,
            "float32": _float32_precision(devices),
            "training": self._model.training,
            "model_config": digest(values.plain(list(configs.values()))).hex(),
            "modules": digest(modules).hex(),
            "code": digest(code, held_code(values)).hex(),
        }
        return Model(name_of(self._model), weights, config=config)

    def reread_weights(self) -> str:
        """Every byte of the tensors that the last reading found."""
        with self._lock:
            alive = {name: t for name, ref in self._tensors.items() if (t := ref()) is not None}
            return self._weights.digest(alive, thorough=True)


def name_of(model: nn.Module) -> str | None:
    """The hub name or path that the model was loaded by."""
    return str(getattr(model, "name_or_path", None) or "") or None


def _registered(configs: Iterable[PreTrainedConfig]) -> list[object]:
    """The functions that the configs choose by name."""
    chosen = []
    for config in configs:
        attention, experts = config._attn_implementation, config._experts_implementation
        chosen += [
            ALL_ATTENTION_FUNCTIONS.get(attention),
            ALL_MASK_ATTENTION_FUNCTIONS.get(attention),
            ALL_EXPERTS_FUNCTIONS.get(_DECODES_WITH.get(experts, experts)),
        ]
    return list(filter(None, chosen))


def _active_adapters(modules: Iterable[nn.Module]) -> str | None:
    """Those of the first layer that PEFT has adapted. All else about them is in `_describe`."""
    layer: Any = next((module for module in modules if "_active_adapter" in vars(module)), None)
    return None if layer is None or layer.disable_adapters else ", ".join(layer.active_adapters)


def _describe(
    name: str,
    module: nn.Module,
    values: Values,
    tensors: dict[str, torch.Tensor],
    configs: dict[int, PreTrainedConfig],
) -> object:
    """A module's class and settings, such as an adapter's scaling. Collects what else it holds."""
    own, kind = vars(module), type(module).__qualname__
    if own["_forward_pre_hooks"] or own["_forward_hooks"]:
        _check_hooks(name or "the model", own["_forward_pre_hooks"], own["_forward_hooks"])
    # It counts its calls, so even a probe would change what the draft computes.
    if kind == "_MapInputEmbedding":
        raise UncacheableError("the draft model samples for a target with another vocabulary")
    if own["training"] and _drops_out(module):
        raise UncacheableError("the model is in training mode: call model.eval()")
    settings: dict[str, object] = {"training": own["training"]}
    if "forward" in own and (kernel := _kernel_of(name, module)):
        settings["forward"] = values.plain(kernel)
    for key, value in {**own["_parameters"], **own["_buffers"], **settings_of(module)}.items():
        if type(value) in SCALARS:
            settings[key] = value
        elif isinstance(value, torch.Tensor):
            tensors[f"{name}.{key}"] = readable(value)
        elif isinstance(value, PreTrainedConfig):
            configs[id(value)] = value
        else:
            settings[key] = values.plain(value)
    return name, kind, settings


def _kernel_of(name: str, module: nn.Module) -> MethodType | None:
    """A `forward` may be replaced by a kernel, or by Accelerate's hook that moves tensors."""
    own = vars(module)
    hook, wrapper = type(own.get("_hf_hook")), getattr(own["forward"], "func", None)
    moves = name_in_code(hook) == "accelerate.hooks.AlignDevicesHook"
    moves &= name_in_code(wrapper).startswith("accelerate.hooks.")
    forward = own["_old_forward" if moves else "forward"]
    if isinstance(forward, MethodType) and forward.__self__ is module:
        if forward.__func__ is type(module).forward:
            return None
        if "_kernel_repo" in own:
            return forward
    raise UncacheableError(f"the forward method of {name or 'the model'} was replaced")


def _drops_out(module: nn.Module) -> bool:
    """Whether training mode makes this module random. Fresh models and adapters are in it."""
    rates = (
        value
        for key, value in (vars(module) | vars(getattr(module, "config", module))).items()
        if key == "p" or any(word in key for word in ("drop", "jitter", "noise", "checkpointing"))
    )
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)


def _check_hooks(owner: str, before: Mapping[int, Any], after: Mapping[int, Any]) -> None:
    for hook in [*before.values(), *after.values()]:
        if not (getattr(hook, "__module__", None) or "").startswith(_OBSERVERS):
            raise UncacheableError(f"a forward hook on {owner} may change its output")


def _check_modes() -> None:
    """A mode can replace any of torch's operations. The one for the default device does not."""
    stacks: tuple[Any, ...] = (_get_current_function_mode_stack, _get_current_dispatch_mode_stack)
    for mode in (mode for stack in stacks for mode in stack()):
        if not isinstance(mode, DeviceContext):
            raise UncacheableError(f"the mode {type(mode).__name__} may change what torch computes")


def _float32_precision(devices: list[str]) -> str:
    """Torch can be told to multiply float32 matrices in TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if "cuda" in devices else torch.backends.mkldnn
    return str(backend.matmul.fp32_precision).replace("none", "ieee")


def _autocast(device: str) -> str | None:
    on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return f"{torch.get_autocast_dtype(device)} on {device}" if on else None
