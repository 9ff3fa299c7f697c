"""Runs docs/extending.md: its package is built and installed, as a third party's would be."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvkeep
from tests.engine import Engine, prompt

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))

exec(FILES["tests/test_sqlite.py"])
TestSQLite = pytest.mark.usefixtures("installed")(globals()["TestSQLite"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = map(tmp_path_factory.mktemp, ("source", "site"))
    for name in FILES.keys() - {"adapter.py"}:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(FILES[name])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir", "--target", site]
    subprocess.run([*pip, "--no-index", "--no-deps", "--no-build-isolation", source], check=True)
    return site


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def test_installing_the_package_adds_its_scheme(tmp_path, request):
    settings = {"memory": 0, "disk": 0, "remote": f"sqlite://{tmp_path}/kv.db?timeout=20s"}
    with pytest.raises(ValueError, match="install the package that adds it"):
        kvkeep.Store(**settings)
    request.getfixturevalue("installed")
    with kvkeep.Store(**settings) as writer, kvkeep.Store(**settings) as reader:
        assert Engine(writer).save(prompt(1, 9)) == Engine(reader).load(prompt(1, 9)) == 9


def test_a_wrong_url_is_an_error(installed):
    with pytest.raises(ValueError, match="write it as sqlite:///"):
        kvkeep.Store(remote="sqlite://kv.db")


def test_two_packages_cannot_share_a_scheme(tmp_path, monkeypatch):
    (rival := tmp_path / "rival-1.dist-info").mkdir()
    (rival / "METADATA").write_text("Name: rival\n")
    (rival / "entry_points.txt").write_text("[kvkeep.remotes]\nfile = rival:Folder\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="rival and kvkeep both add file://"):
        kvkeep.Store(remote=(tmp_path / "remote").as_uri())


def test_a_store_needs_no_pytest(tmp_path):
    code = "import sys, kvkeep; sys.modules['pytest'] = None; kvkeep.Store(remote=sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, (tmp_path / "remote").as_uri()], check=True)


def test_the_adapter_runs():
    names = {}
    exec(FILES["adapter.py"], names)
    assert names["full"][13].equal(names["full"][3])
