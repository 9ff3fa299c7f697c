import subprocess
from pathlib import Path

from benchmarks import envs


def test_the_back_end_against_sglangs_own_pools_and_controller():
    command = [envs.python("sglang"), "-m", "pytest", "-q", Path(__file__).with_name("inside")]
    subprocess.run(command, cwd=envs.ROOT, env=envs.variables("sglang"), check=True)
