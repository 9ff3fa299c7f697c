"""For what an engine's interface does not tell an adapter."""

import functools
from collections.abc import Callable, Iterable


def wrap(target: object, methods: Iterable[str], around: Callable[..., object]) -> None:
    """Makes those of the methods that an object or a class has call `around(method, *arguments)`.

    On a class, the first of the arguments is the instance.
    """
    for name in methods:
        if method := getattr(target, name, None):
            setattr(target, name, _wrapped(method, around))


def _wrapped(method: Callable[..., object], around: Callable[..., object]) -> object:
    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        return around(method, *args, **kwargs)

    return call
