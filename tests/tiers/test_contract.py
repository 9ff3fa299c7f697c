import contextlib

import pytest

import kvkeep
from kvkeep.testing.contract import TierContract


@pytest.fixture
def open_(request, folder):
    with contextlib.ExitStack() as stack:
        yield lambda **more: stack.enter_context(kvkeep.Store(folder, **request.cls.tiers, **more))


class TestMemory(TierContract):
    tiers = {"memory": "32MiB", "disk": 0}  # noqa: RUF012


class TestDisk(TierContract):
    tiers = {"memory": 0, "disk": "64MiB"}  # noqa: RUF012
