import pytest

from tests.cli.terminal import in_terminal
from tests.engine import Engine, entry_files, prompt


@pytest.fixture
def entries(open_store, folder):
    with open_store(0, "4MiB") as store:
        Engine(store).save(prompt(1, 32))
    return entry_files(folder)


def test_it_fails_until_the_problems_are_fixed(cli, entries):
    assert cli("check") == "Checked 4 entries (512 KiB): no problems.\n"
    _, _, damaged, missing = entries
    damaged.write_bytes(b"\0" + damaged.read_bytes()[:-1])
    missing.unlink()
    found = cli("check", "--json", status=1)
    assert (found["damaged"], found["missing"]) == ([str(damaged)], [str(missing)])
    assert f"damaged: {damaged}\n" in cli("check", status=1)
    assert cli("check", "--fix").endswith("2 problems, fixed.\n")
    assert cli("check") == "Checked 2 entries (256 KiB): no problems.\n"


@pytest.mark.parametrize("kept", [0, 4096, 8192])
def test_a_damaged_ledger_is_rebuilt(cli, entries, folder, kept):
    (ledger,) = folder.rglob("ledger.db")
    content = ledger.read_bytes()
    ledger.write_bytes(content[:kept].ljust(len(content), b"\xff"))
    cli("check", "--fix")
    assert cli("check") == "Checked 4 entries (512 KiB): no problems.\n"


def test_a_terminal_gets_a_progress_bar(entries, folder):
    with in_terminal("check", "--dir", folder) as terminal:
        terminal.expect("no problems")
    assert b"Checking" in terminal.shown


def test_entries_under_another_key_are_not_called_checked(cli, open_store, monkeypatch):
    monkeypatch.setenv("KVKEEP_KEY", "k" * 32)
    with open_store(0, "4MiB") as store:
        Engine(store).save(prompt(1, 32))
    assert cli("check", "--json")["unverified"] == 0
    monkeypatch.delenv("KVKEEP_KEY")
    assert cli("check", "--json")["unverified"] == 4
    assert "0 entries (0 bytes): no problems.\n4 other entries could not be" in cli("check")
