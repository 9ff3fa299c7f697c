import contextlib

import pytest

from benchmarks import servers
from tests.tiers.remote.machines import open_  # noqa: F401

KINDS = {"valkey": servers.valkey, "cluster": servers.valkey_cluster, "s3": servers.seaweedfs}


@pytest.fixture(autouse=True)
def _aws(monkeypatch):
    for name, value in servers.AWS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def running():
    """Each server starts at its first use, and then serves all tests."""
    with contextlib.ExitStack() as stack:
        started = {}

        def running_(kind):
            if kind not in started:
                started[kind] = stack.enter_context(KINDS[kind]())
            started[kind].flush()
            return started[kind]

        yield running_


@pytest.fixture(params=KINDS)
def server(request, running):
    return running(request.param)


@pytest.fixture
def url(server):
    """Patient, since a busy test machine must not pass for a slow remote."""
    return server.with_options("timeout=20s")
