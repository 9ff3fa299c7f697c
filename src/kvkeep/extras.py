"""The error for an optional dependency that is missing, or too old to import from."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ImportError, ValueError):
    """A ValueError too, as it is often a setting that cannot be used."""


@contextmanager
def needing(requirement: str) -> Iterator[None]:
    """Goes around imports that work once `requirement`, such as kvkeep[redis], is installed."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(f"{error}: pip install '{requirement}'", name=error.name) from error
