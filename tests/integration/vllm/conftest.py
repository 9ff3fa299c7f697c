"""These tests need vLLM's classes or its client, so `test_environment.py` runs them there."""

import os
from importlib.util import find_spec

import pytest

from benchmarks.envs import PRIVATE

INSIDE = find_spec("vllm") is not None


def pytest_ignore_collect(collection_path):
    if collection_path.name.startswith("test_"):
        return (collection_path.name == "test_environment.py") == INSIDE
    return None


@pytest.fixture(scope="session", autouse=True)
def _private():
    """Servers outlive a test, so they too must not see the developer's settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("KVKEEP_")]:
            patch.delenv(name)
        for name, value in (PRIVATE | {"KVKEEP_CONFIG": os.devnull, "KVKEEP_WAIT": "1"}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.integration.vllm import models  # noqa: PLC0415 - only in vLLM's environment

    return models.llama(tmp_path_factory.mktemp("llama"))
