import subprocess
from pathlib import Path

import pytest

from benchmarks import envs

FILES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_with_vllm(path):
    command = [envs.python("vllm"), "-m", "pytest", "-q", path]
    done = subprocess.run(command, env=envs.variables("vllm"), cwd=envs.ROOT, check=False)
    assert done.returncode == 0
