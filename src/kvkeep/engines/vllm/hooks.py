"""For the little that vLLM's connector interface does not cover."""

import sys
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper


def wrap(target: object, methods: Iterable[str], around: Callable[..., object]) -> None:
    """Makes those of the methods that this one object has call `around(method, *arguments)`."""
    for name in methods:
        if method := getattr(target, name, None):
            setattr(target, name, update_wrapper(partial(around, method), method))


def survive_module_scan() -> None:
    """Or a second engine in this process fails to start, in vLLM 0.32.

    vLLM reads the `__dict__` of every global, and llvmlite takes that for a C function's name.
    """
    if ffi := sys.modules.get("llvmlite.binding.ffi"):
        ffi.lib._fntab["__dict__"] = {}
