"""The code that a module runs, with the globals and class attributes that it names."""

import inspect
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from kvkeep.engines.transformers.values import Values, name_in_code

_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen "
_LIBRARIES = ("torch", "transformers", "peft")  # even from a checkout; others lie in site-packages


def code_of(start: Any, kind: type, values: Values) -> object:
    """All that `start`, a method of `kind`, leads to.

    Installed code is known by name, and searched for patches. The user's own is read in full.
    """
    found: list[object] = []
    functions = [start]
    for function in functions:  # which grows
        if isinstance(function, nn.Module):  # the `kernels` package wraps functions in these
            found.append(values.plain(function))
            functions += _run_by(function)
            continue
        if not isinstance(function, FunctionType):
            found.append(name_in_code(function))
            continue
        code, own = function.__code__, not _is_installed(function)
        found.append((function.__globals__.get("__name__"), code.co_qualname))
        if own:
            found.append(values.plain([function, *map(_instructions, _nested(code))]))
        elif function.__module__ != start.__module__:
            continue
        for name, value in _named_by(function, kind):
            if callable(value):
                functions += [] if any(value is known for known in functions) else [value]
            elif own and not isinstance(value, property):
                found.append((name, values.plain(value)))
    return found


def _run_by(module: nn.Module) -> list[Any]:
    forward = type(module).forward
    enclosed = inspect.getclosurevars(forward).nonlocals.values()
    return [forward, *filter(inspect.isfunction, enclosed)]


def _is_installed(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in _LIBRARIES or file.startswith(_STANDARD_LIBRARY) or "-packages" in file


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> object:
    constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
    return code.co_code, code.co_names, constants


def _named_by(function: FunctionType, kind: type) -> Iterator[tuple[str, Any]]:
    if wrapped := getattr(function, "__wrapped__", None):
        yield "__wrapped__", wrapped
    for name in (name for code in _nested(function.__code__) for name in code.co_names):
        for value in (function.__globals__.get(name), getattr(kind, name, None)):
            if value is not None and not name.startswith("__"):
                yield name, getattr(value, "__func__", value)
