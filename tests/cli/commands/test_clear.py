import pytest
from click.testing import CliRunner

from kvkeep import Model, Store
from kvkeep.cli import main
from tests.cli.terminal import in_terminal
from tests.engine import BLOCK_BYTES, Engine, entry_files, prompt, save_three_ways

PROMPT = prompt(1, 8)


@pytest.fixture
def left(open_store):
    return save_three_ways(open_store(), PROMPT)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([], [0, 0, 0]),
        (["--model", "other"], [8, 8, 0]),
        (["--salt", "tenant"], [8, 0, 8]),
        (["--salt", ""], [8, 8, 8]),
        (["--older-than", "30m"], [0, 8, 8]),
        (["--older-than", "2 hours"], [8, 8, 8]),
        (["--model", "other", "--salt", "tenant"], [8, 8, 8]),
    ],
)
def test_a_script_clears_what_it_names_unasked(cli, left, conditions, expected):
    size = (24 - sum(expected)) * BLOCK_BYTES
    assert cli("clear", "--json", *conditions) == {"freed_bytes": {"disk": size, "memory": size}}
    assert left() == expected


@pytest.mark.parametrize("name", ["othre", ""])
def test_an_unknown_model_lists_the_known_ones(cli, left, name):
    assert "it has 'org/model', 'other'" in cli("clear", "--model", name, status=1)
    assert left() == [8, 8, 8]


def test_entries_that_a_salt_cannot_reach_are_pointed_out(cli, open_store):
    with open_store() as store:
        Engine(store, model=Model("served", "w", config={"engine": "sglang 0.5.23"})).save(PROMPT)
    assert "those of 'served' stay" in cli("clear", "--salt", "tenant")


@pytest.mark.parametrize("age", ["7", "soon", "-1d", "", "1.2.3d", "1M", "9" * 400 + "d"])
def test_an_unclear_age_is_refused(cli, age):
    assert "is not an age" in cli("clear", "--older-than", age, status=2)


@pytest.mark.parametrize(("answer", "status", "blocks"), [("\n", 1, 8), ("y\n", 0, 0)])
def test_a_terminal_is_asked_before_everything_goes(left, folder, answer, status, blocks):
    with in_terminal("clear", "--dir", folder) as terminal:
        terminal.expect("Remove all 384 KiB")
        terminal.type(answer)
        assert terminal.process.wait(60) == status
    assert left() == [blocks] * 3


def test_yes_answers_beforehand(left, folder):
    with in_terminal("clear", "--dir", folder, "--yes") as terminal:
        terminal.expect("Removed 384 KiB from disk and 384 KiB from memory.")


def test_this_machine_is_cleared_though_the_remote_refuses(cli, left, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KVKEEP_REMOTE", f"file://{tmp_path}/not/mounted")
        assert "this machine is cleared, but not the remote" in cli("clear", "--yes", status=1)
    assert left() == [0] * 3


@pytest.fixture
def remote(open_store, tmp_path, monkeypatch):
    """The files of another machine's prompt."""
    (shared := tmp_path / "remote").mkdir()
    monkeypatch.setenv("KVKEEP_REMOTE", shared.as_uri())
    with Store(tmp_path / "elsewhere") as store:
        Engine(store, model=Model("theirs", "w")).save(PROMPT)
    open_store().close()
    return lambda: len(entry_files(shared))


def test_a_script_must_say_yes_to_empty_the_remote(cli, left, remote, folder):
    before = remote(), entry_files(folder)
    assert "add --yes" in cli("clear", status=1)
    assert (remote(), entry_files(folder)) == before
    assert "from remote" in cli("clear", "--yes")
    assert not remote()
    assert left() == [0] * 3


@pytest.mark.parametrize("options", [[], ["--yes"]])
def test_a_mistyped_folder_leaves_the_remote_alone(remote, tmp_path, options):
    with in_terminal("clear", "--dir", tmp_path / "typo", *options) as terminal:
        terminal.expect("the remote is left alone")
        assert terminal.process.wait(60) == 1
    assert remote()


def test_a_wrong_folder_that_exists_leaves_the_remote_alone(remote, folder, monkeypatch):
    monkeypatch.setenv("KVKEEP_DIR", str(folder.parent))
    assert "the remote is left alone" in CliRunner().invoke(main, "clear --yes").output
    assert remote()


def test_a_machine_that_runs_no_engine_can_clear_the_remote(remote, tmp_path, monkeypatch):
    monkeypatch.delenv("KVKEEP_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "from remote" in CliRunner().invoke(main, "clear --yes").output
    assert not remote()


def test_this_machine_can_be_cleared_alone(cli, left, remote):
    assert "from remote" not in cli("clear", "--local")
    assert remote()
    assert left() == [0] * 3


def test_a_model_is_unknown_only_if_the_remote_lacks_it_too(cli, remote):
    assert "has no model 'Theirs'" in cli("clear", "--model", "Theirs", status=1)
    assert remote()
    assert "from remote" in cli("clear", "--model", "theirs")
    assert not remote()
