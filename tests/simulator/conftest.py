import json

import pytest
from click.testing import CliRunner

from kvkeep.cli import main


@pytest.fixture
def simulate(tmp_path):
    """Runs the command on a log with this text."""

    def run(text, *arguments, status=0):
        log = tmp_path / "<b>log.jsonl"
        log.write_bytes(text if isinstance(text, bytes) else text.encode())
        argv = ["simulate", str(log), *map(str, arguments)]
        result = CliRunner().invoke(main, argv, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in argv else result.output

    return run
