import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stress.site import can_mount
from tests.stress.summary import Sample, growth


@pytest.mark.skipif(sys.platform != "linux", reason="the tool reads /proc")
def test_a_round_of_every_fault_ends_with_no_wrong_byte_hang_or_leak():
    command = [sys.executable, "-m", "tests.stress", "--minutes", "0.06", "--seed", "0"]
    root = Path(__file__).parents[2]
    done = subprocess.run(
        command, cwd=root, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    figures = dict(re.findall(r"^ *(\w.*?)  +([\d,]+)$", done.stdout, re.MULTILINE))
    happened = {name for name, count in figures.items() if count != "0"}
    assert happened >= {"kills", "stops", "forks", "runs of clear", "runs of check", "from memory"}
    assert happened >= {"entries damaged or deleted", "databases damaged or deleted"}
    assert "remote outages" in happened
    assert ("full disks" in happened) == can_mount()


def test_steady_growth_is_a_leak_but_a_warm_up_is_not():
    def run(mebibytes):
        return [Sample(t, [mebibytes(t) << 20], [0], [0], [0]) for t in range(0, 1800, 15)]

    assert not list(growth(run(lambda t: min(t, 100))))
    assert list(growth(run(lambda t: t // 15)))
