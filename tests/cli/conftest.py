import json

import pytest
from click.testing import CliRunner

from kvkeep.cli import main


@pytest.fixture
def cli(folder):
    """Runs a command on the store in `folder`."""

    def run(command, *arguments, status=0, stdin=None):
        argv = [command, "--dir", str(folder), *map(str, arguments)]
        result = CliRunner().invoke(main, argv, stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in argv and result.stdout else result.output

    return run
