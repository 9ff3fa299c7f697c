"""The tests that every tier must pass, for pytest. docs/extending.md shows their use."""

from kvkeep.extras import needing

with needing("kvkeep[testing]"):
    import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{m}" for m in ("contract", "engine", "remotes")))

from kvkeep.testing.remotes import RemoteContract  # noqa: E402 - rewriting precedes the import

__all__ = ["RemoteContract"]
