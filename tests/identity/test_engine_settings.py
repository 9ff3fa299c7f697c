import pytest

from kvkeep.identity.engine_settings import Incidental, with_content

INCIDENTAL = Incidental(cache="# the dtype counts\n size num_*", variables="LOG_*")


def test_only_what_is_listed_in_its_own_section_is_incidental():
    assert all(INCIDENTAL.has("cache", name) for name in ("size", "num_blocks", "master_port"))
    assert not any(INCIDENTAL.has("cache", name) for name in ("dtype", "block_size", "transport"))
    assert not INCIDENTAL.has("model", "size")


def test_variables_count_but_are_never_shown(monkeypatch):
    for name in ("LOG_LEVEL", "API_KEY", "SERVICE_HOST", "PORT_8000_TCP_PROTO", "NOVELTY"):
        monkeypatch.setenv(f"ENGINE_{name}", "a secret")
    variables = INCIDENTAL.other_variables("ENGINE_")
    assert list(variables) == ["ENGINE_NOVELTY"]
    assert "secret" not in str(variables)
    monkeypatch.setenv("ENGINE_NOVELTY", "another")
    assert INCIDENTAL.other_variables("ENGINE_") != variables


def test_a_setting_that_names_a_file_stands_for_its_content(tmp_path):
    scales = tmp_path / "scales.json"
    scales.write_text("[1.0]")
    before = with_content(str(scales))
    scales.write_text("[2.0]")
    assert with_content(str(scales)) != before
    others = [str(tmp_path), "auto", "", "\0", "x" * 5000, 3]
    assert list(map(with_content, others)) == others


@pytest.mark.parametrize(
    "name",
    [
        *("POD_NAME", "NODE_NAME", "NAMESPACE", "REPLICA_ID", "HOSTNAME", "MASTER_ADDRESS", "PID"),
        *("ROUTER_SERVICE_PORT_HTTP", "HF_TOKEN", "AUTH_TOKEN", "ADMIN_KEY", "API_KEYS"),
    ],
)
def test_where_a_replica_runs_and_its_credentials_are_incidental(name):
    assert INCIDENTAL.has("variables", name)


def test_a_file_counts_alike_in_any_folder_and_a_number_is_no_file(tmp_path, monkeypatch):
    copies = [tmp_path / pod / "scales.json" for pod in "ab"]
    for copy in copies:
        copy.parent.mkdir()
        copy.write_text("[1.0]")
    assert with_content(str(copies[0])) == with_content(str(copies[1]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").write_text("a log")
    assert with_content("1") == "1"
