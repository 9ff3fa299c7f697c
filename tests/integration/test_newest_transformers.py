"""The development set has the oldest Transformers that kvkeep admits, but users get the newest."""

import os
import subprocess
import sys

from benchmarks.envs import ROOT


def test_with_the_newest_transformers(tmp_path):
    site = tmp_path / "site-packages"  # kvkeep takes code anywhere else for the user's own
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*pip, "--requirement", ROOT / "envs/transformers.txt"], check=True)
    tests = ["tests/engines/transformers", "tests/cli/commands/test_generate.py"]
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, cwd=ROOT, check=False)
    assert done.returncode == 0
