"""The code that a module runs, with the globals and class attributes that it names."""

import re
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from kvkeep.engines.transformers.identity.values import Values, enclosed_by, name_in_code, parts_of
from kvkeep.identity.digest import digest

_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen "
_LIBRARIES = ("torch", "transformers", "peft")  # even from a checkout
# A kernel from the hub is imported from its snapshot, under a name that is unique to its build.
_INSTALLED = re.compile(r"-packages|/snapshots/[0-9a-f]{40}/")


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
            found.append(values.plain([parts_of(function), *map(_instructions, _nested(code))]))
        elif function.__module__ != start.__module__:
            continue
        for name, value in _named_by(function, kind):
            if callable(value):
                functions += [] if any(value is known for known in functions) else [value]
            elif own:
                found.append((name, values.plain(value)))
    return found


def held_code(values: Values) -> list[bytes]:
    """The user's own code that modules hold as values, such as a lambda or a helper object."""
    return sorted(  # since sets are met in any order
        digest(code_of(function, held if isinstance(held, type) else object, values))
        for held in values.named_code  # which grows
        for function in _entry_points(held)
        if isinstance(function, FunctionType) and not _is_installed(function)
    )


def _entry_points(held: FunctionType | type) -> list[Any]:
    if not isinstance(held, type):
        return [held]
    if issubclass(held, nn.Module):
        return [held.forward]
    members = (member for kind in held.__mro__ for member in vars(kind).items())
    return [_function_in(m) for name, m in members if name == "__call__" or name[:2] != "__"]


def _function_in(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _run_by(module: nn.Module) -> list[Any]:
    forward = type(module).forward
    return [forward, *(value for value in enclosed_by(forward) if isinstance(value, FunctionType))]


def _is_installed(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return (
        package in _LIBRARIES or file.startswith(_STANDARD_LIBRARY) or bool(_INSTALLED.search(file))
    )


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
                yield name, _function_in(value)
