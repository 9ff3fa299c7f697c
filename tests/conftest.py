import os

import pytest


@pytest.fixture(autouse=True)
def _isolated_settings(tmp_path, monkeypatch):
    """No test sees the developer's settings or touches their store."""
    for name in [name for name in os.environ if name.startswith("KVKEEP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("KVKEEP_DIR", str(tmp_path / "default-store"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
