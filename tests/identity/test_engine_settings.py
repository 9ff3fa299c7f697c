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
