import contextlib
import itertools

import pytest

import kvkeep


@pytest.fixture
def open_(tmp_path, url):
    """Opens stores that share only the remote at `url`."""
    folders = (tmp_path / f"machine-{number}" for number in itertools.count())
    with contextlib.ExitStack() as stack:

        def machine(**more):
            usual = {"dir": next(folders), "memory": "32MiB", "disk": "64MiB", "remote": url}
            return stack.enter_context(kvkeep.Store(**usual | more))

        yield machine


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def link_of(store):
    return store._runtime().remote.link
