import subprocess
import sys

import pytest

from kvkeep import Model
from tests.engine import Engine, prompt

LOOKING = [["stats"], ["top", "--interval", "0.1"], ["explain"], ["ls"]]
COMMANDS = [*LOOKING, ["check"], ["clear"]]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_missing_or_empty_store_gets_a_hint_and_stays_so(cli, folder, command):
    assert f"No store is at {folder}. Fill it" in cli(*command)
    assert not folder.exists()
    folder.mkdir()
    assert f"The store at {folder} is empty" in cli(*command)
    cli(*command, "--json")
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_mistake_is_one_line(cli, folder, monkeypatch, command):
    folder.touch()
    (error,) = cli(*command, status=1).splitlines()
    assert "is not a folder" in error
    monkeypatch.setenv("KVKEEP_DISK", "plenty")
    (error,) = cli(*command, status=1).splitlines()
    assert "KVKEEP_DISK" in error


@pytest.mark.parametrize("command", LOOKING, ids=lambda command: command[0])
def test_a_name_stays_text(cli, open_store, command):
    with open_store() as store:
        engine = Engine(store, model=Model("[/red]:smile: 模型\x1b[2J\n\udcff", "w"))
        engine.load(prompt(1, 4))
        engine.save(prompt(1, 4))
    output = cli(*command)
    assert output.count(r"[/red]:smile: 模型\x1b[2J\n\udcff") == 1
    assert "\x1b" not in output


def test_no_command_imports_torch_without_a_model(open_store, folder):
    with open_store() as store:
        Engine(store).save(prompt(1, 4))
    code = f"""if True:
        import sys
        from kvkeep.cli import main
        main(["--help"], standalone_mode=False)
        assert "numpy" not in sys.modules
        for command in {[*COMMANDS, ["doctor"], ["stats", "--prometheus"]]}:
            main([*command, "--dir", sys.argv[1]], standalone_mode=False)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, folder], check=True, stdin=subprocess.DEVNULL)
