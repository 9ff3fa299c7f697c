import json
import subprocess
import sys
from zipfile import ZipFile

import pytest
from packaging.utils import canonicalize_name

from benchmarks import envs


def pip(python, *arguments):
    command = [python, "-m", "pip", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, envs.ROOT)
    [wheel] = folder.iterdir()
    return wheel


def test_the_wheel_is_all_of_the_source_and_pure_python(wheel):
    source = envs.ROOT / "src"
    expected = {str(path.relative_to(source)) for path in source.rglob("*.py")}
    with ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == expected | {"kvkeep/py.typed"}
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_installing_beside_an_engine_changes_none_of_its_packages(wheel, engine):
    python = envs.python(engine)
    present = {
        canonicalize_name(p["name"]) for p in json.loads(pip(python, "list", "--format=json"))
    }
    wanted = f"{wheel}[transformers,redis,s3,encryption]"
    report = json.loads(pip(python, "install", "--dry-run", "--quiet", "--report", "-", wanted))
    installed = {canonicalize_name(item["metadata"]["name"]) for item in report["install"]}
    assert "torch" in present
    assert installed & present <= {"kvkeep"}
