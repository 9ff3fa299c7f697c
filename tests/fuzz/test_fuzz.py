import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="atheris has no wheel here"
)
def test_every_parser_withstands_a_short_seeded_run(tmp_path):
    path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        [sys.executable, "-m", "tests.fuzz"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    guided = re.findall(r"DONE +cov: [1-9]", done.stderr)
    assert len(guided) == done.stderr.count("\n## ") > 0
