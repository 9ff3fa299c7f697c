import pytest

from kvkeep.testing.remotes import link_of, machines  # noqa: F401


@pytest.fixture
def open_(tmp_path, url):
    with machines(tmp_path, url) as machine:
        yield machine


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
