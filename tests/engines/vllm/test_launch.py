import pytest

from kvkeep.engines.vllm import launch

SERVE = ["vllm", "serve", "model"]


@pytest.mark.parametrize(
    ("command", "known"),
    [
        ("vllm serve model", True),
        ("/opt/env/bin/vllm serve", True),
        ("uv run vllm serve model", True),
        ("python3 -u -m vllm.entrypoints.openai.api_server --model model", True),
        ("vllm bench serve", False),
        ("vllm", False),
        ("python -m sglang.launch_server --model-path vllm", False),
    ],
)
def test_recognizes(command, known):
    assert launch.recognizes(command.split()) == known


@pytest.mark.parametrize(
    "option",
    [
        "--kv-transfer-config",
        "--kv_transfer_config={}",
        "--kv-transfer-config.kv_role=kv_both",
        "--kv-transfer",
        "--kv-offloading-size=4",
    ],
)
def test_the_users_own_connector_is_a_clash(option):
    with pytest.raises(ValueError, match=f"^{option.split('=')[0]} chooses a KV connector"):
        launch.command([*SERVE, option])


def test_similar_options_are_no_clash():
    given = [*SERVE, "--kv-cache-dtype", "fp8", "--kv-events-config", "{}"]
    assert launch.command(given)[: len(given)] == given


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_clash_in_the_config_file(tmp_path, start):
    path = tmp_path / "serve.yaml"
    path.write_text(f"{start}kv_transfer_config:\r\n  kv_role: kv_both\r\n", encoding="utf-8")
    with pytest.raises(ValueError, match=r"kv_transfer_config in .*serve\.yaml"):
        launch.command([*SERVE, "--config", str(path)])


def test_a_missing_config_file_is_named():
    with pytest.raises(ValueError, match=r"cannot read --config none\.yaml"):
        launch.command([*SERVE, "--config", "none.yaml"])


def test_the_users_shutdown_timeout_stands(tmp_path):
    (tmp_path / "serve.yaml").write_text("shutdown-timeout: 0")
    assert "--shutdown-timeout" in launch.command(SERVE)
    for given in (["--shutdown_timeout=5"], ["--config", str(tmp_path / "serve.yaml")]):
        assert "--shutdown-timeout" not in launch.command(SERVE + given)
