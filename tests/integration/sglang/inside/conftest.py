"""Tests that run in SGLang's environment, on its real pools and controller, with no server."""

import envs.sglang_cpu  # noqa: F401

# isort: split
import pytest

from kvkeep.engines.sglang import updates, weights
from tests.integration.sglang.inside import parts


@pytest.fixture(autouse=True)
def _fresh_launch(_isolated_settings, monkeypatch):
    monkeypatch.setenv("KVKEEP_MEMORY", "32MiB")
    parts.launch()
    yield
    while parts.OPEN:
        parts.OPEN.pop()()
    updates.watch().__init__(missed_some=False)
    weights._checkpoint.cache_clear()
    weights._file.cache_clear()
