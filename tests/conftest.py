import contextlib
import logging
import os

import pytest

import kvkeep


@pytest.fixture(autouse=True)
def _isolated_settings(tmp_path, monkeypatch):
    """No test sees the developer's settings or touches their store."""
    for name in [name for name in os.environ if name.startswith("KVKEEP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("KVKEEP_DIR", str(tmp_path / "default-store"))
    monkeypatch.setenv("KVKEEP_WAIT", "1")  # a tiny model recomputes sooner than a busy disk loads
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def _own_logging():
    """A command that runs in this process leaves the log as it was."""
    log = logging.getLogger("kvkeep")
    handlers, level = log.handlers, log.level
    yield
    log.handlers = handlers
    log.setLevel(level)


@pytest.fixture
def own_shared_memory(tmp_path, monkeypatch):
    """Out of reach of the tests that run beside this one, which remove any unused arena."""
    (root := tmp_path / "shm").mkdir()
    monkeypatch.setattr("kvkeep.tiers.memory.arena.ROOT", root)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def open_store(folder):
    """Opens stores on one folder, and closes them after the test."""
    with contextlib.ExitStack() as stack:

        def open_(memory="16MiB", disk="64MiB", **settings):
            return stack.enter_context(kvkeep.Store(folder, memory, disk, **settings))

        yield open_
