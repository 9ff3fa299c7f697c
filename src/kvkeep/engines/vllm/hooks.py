"""For the few events that vLLM's connector interface does not announce."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper


def wrap(target: object, methods: Iterable[str], around: Callable[..., object]) -> None:
    """Makes those of the methods that this one object has call `around(method, *arguments)`."""
    for name in methods:
        if method := getattr(target, name, None):
            setattr(target, name, update_wrapper(partial(around, method), method))
