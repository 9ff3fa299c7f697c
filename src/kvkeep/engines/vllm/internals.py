"""Finds the objects of vLLM's that its connector interface leaves out."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any


def callers(kind: type) -> Iterator[Any]:
    """The objects of this kind up the stack: vLLM hands a connector none of its own."""
    owners = (call.frame.f_locals.get("self") for call in inspect.stack(context=0))
    return (owner for owner in owners if isinstance(owner, kind))


def caller(kind: type) -> Any:
    if (nearest := next(callers(kind), None)) is None:
        raise RuntimeError("kvkeep does not support this version of vLLM: see docs/vllm.md")
    return nearest


def survive_module_scan() -> None:
    """Or a second engine in this process fails to start, in vLLM 0.32.

    vLLM reads the `__dict__` of every global, and llvmlite takes that for a C function's name.
    """
    if ffi := sys.modules.get("llvmlite.binding.ffi"):
        ffi.lib._fntab["__dict__"] = {}
