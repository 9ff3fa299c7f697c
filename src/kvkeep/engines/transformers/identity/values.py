"""Whatever a module holds, as JSON. What cannot be seen into makes the model uncacheable."""

import enum
import logging
import re
import threading
from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from kvkeep.engines.transformers.reuse import UncacheableError
from kvkeep.identity.live_weights import tensors_digest

# Where a model came from and how it is called, as opposed to what it computes.
_INCIDENTAL = frozenset(vars(nn.Module())) | {
    *("name_or_path", "_name_or_path", "_commit_hash", "architectures", "transformers_version"),
    *("generate", "prepare_inputs_for_generation", "generation_config", "peft_config"),
    *("_is_hf_initialized", "_output_capturing_hooks_installed", "_weight_conversions"),
    *("_compiled_call", "_last_compile_config", "_cache", "all_tied_weights_keys", "use_cache"),
    *("dtype", "rope_deltas", "_experts_implementation_internal"),  # set while loading or decoding
    *("forward", "_old_forward", "_hf_hook"),  # Accelerate's, which move tensors between devices
    "hf_device_map",  # "auto" follows the memory that is free
    # A kernel that is in use shows as a replaced `forward`.
    *("_use_kernels", "_kernels_mode", "_kernels_device", "_kernel_repo", "kernel_config"),
    "_attn_implementation_internal",  # which has a key of its own
}
SCALARS = frozenset({bool, int, float, str, type(None)})
_PRINTABLE = enum.Enum | torch.dtype | torch.device | bytes | complex | range | slice | PurePath
_INERT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))


class Values:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        """The `modules` are described elsewhere, so a reference to one is just its name."""
        self._references: dict[int, object] = {id(m): name for name, m in modules.items()}
        self.named_code: list[FunctionType | type] = []
        """The functions and classes that were met. Their instructions are yet to be read."""

    def plain(self, value: Any) -> object:
        if isinstance(value, bool | int | float | str | None):
            return value
        if id(value) in self._references:
            return "reference", self._references[id(value)]
        self._references[id(value)] = len(self._references)  # in case it contains itself
        try:
            return self._contents(value)
        finally:
            del self._references[id(value)]

    def _contents(self, value: Any) -> object:
        match value:
            case PreTrainedConfig():
                return self.plain(settings_of(value))
            case Mapping():
                return {str(key): self.plain(item) for key, item in value.items()}
            case list() | tuple() | deque():
                return list(map(self.plain, value))
            case set() | frozenset():
                return sorted(str(self.plain(item)) for item in value)
            case torch.Tensor():
                return tensors_digest({"": readable(value)})
            case np.generic() | np.ndarray():
                return self.plain(value.tolist())
            case _ if value is ... or isinstance(value, _PRINTABLE):
                return str(value)
        code = value.__func__ if isinstance(value, MethodType) else value
        if isinstance(code, FunctionType | type) and code not in self.named_code:
            self.named_code.append(code)
        return self.plain(parts_of(value))


def settings_of(holder: object) -> dict[str, Any]:
    own = vars(holder).copy()  # PEFT sets attributes during other threads' calls
    return {key: value for key, value in own.items() if key not in _INCIDENTAL}


def name_in_code(code: Any) -> str:
    module = getattr(code, "__module__", None)
    return f"{module}.{getattr(code, '__qualname__', type(code).__qualname__)}"


def enclosed_by(function: Any) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]


def readable(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise UncacheableError("some weights are offloaded, so they cannot be identified")
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_quantized or tensor.is_sparse:
        raise UncacheableError(
            f"packed or sharded weights ({type(tensor).__name__}) cannot be identified"
        )
    return tensor


def parts_of(value: Any) -> object:
    """What code or an object is made of."""
    kind = type(value)
    match value:
        case FunctionType():
            return name_in_code(value), enclosed_by(value), value.__defaults__, value.__kwdefaults__
        case BuiltinFunctionType() | type():
            return name_in_code(value)
        case MethodType():
            return name_in_code(value), value.__self__
        case partial():
            return value.func, value.args, value.keywords
        case ModuleType():
            return value.__name__
        case re.Pattern():
            return value.pattern, value.flags
        case nn.Module():
            held = settings_of(value), value._parameters, value._buffers, value._modules
            return kind, vars(value).get("forward"), *held
        case _ if isinstance(value, _INERT):
            return kind
        case _ if hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            return kind, object.__getstate__(value)
    raise UncacheableError(f"the model holds a {kind.__name__}, which cannot be identified")
