import pytest

from tests.tiers.remote.machines import open_  # noqa: F401


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared folder"


@pytest.fixture
def url(shared):
    return f"{shared.as_uri()}?timeout=20s"
