import re
import sys
from importlib import import_module

import pytest
from click.testing import CliRunner

import kvkeep
from kvkeep.cli import main
from tests.engine import MODEL, Engine, prompt


@pytest.fixture
def without(monkeypatch):
    """Hides a package, and forgets those of our modules that may have imported it."""

    def hide(package, *ours):
        for name in [name for name in sys.modules if name.startswith((f"{package}.", *ours))]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, package, None)

    return hide


@pytest.mark.parametrize("command", ["generate", "explain", "warm", "pin", "simulate"])
def test_a_command_ends_with_the_install_command(without, command):
    with kvkeep.Store(memory="1MiB") as store:
        Engine(store).save(prompt(1, 2))  # so that `explain` knows the model
    without("transformers", "kvkeep.engines.transformers", "kvkeep.simulator.served_model")
    argv = [command, "--model", MODEL.name, __file__]
    result = CliRunner().invoke(main, argv, catch_exceptions=False)
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: .*: pip install 'kvkeep\[transformers\]'\n", result.stderr)


def test_attach_gives_the_install_command(without):
    without("transformers", "kvkeep.engines.transformers")
    with pytest.raises(ImportError, match=r"pip install 'kvkeep\[transformers\]'"):
        kvkeep.attach(None)


def test_the_contract_suite_gives_the_install_command(without):
    without("pytest", "kvkeep.testing")
    with pytest.raises(ImportError, match=r"pip install 'kvkeep\[testing\]'"):
        import_module("kvkeep.testing")
