import json
import shlex
import subprocess
import sys

import pytest

from kvkeep.engines.sglang.launch import EXTRA_CONFIG, command, recognizes

SERVE = ["sglang", "serve", "org/model"]
EXTRA = "--hicache-storage-backend-extra-config"
ADDED = ["--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic", EXTRA]


def extra_of(*flags):
    return json.loads(command([*SERVE, *flags])[-1])


@pytest.mark.parametrize(
    "line",
    [
        "python -m sglang.launch_server --model org/model",
        "/opt/env/bin/sglang serve org/model",
        "uv run -- sglang serve --config server.yaml",
        "python serve.py --model-path org/model",
        "./serve.sh --model-path=org/model",
    ],
)
def test_the_ways_to_start_sglang_are_recognized(line):
    assert recognizes(shlex.split(line))


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve org/model",
        "sglang version",
        "python -m sglang.bench_serving --model org/model",
        "python train.py",
    ],
)
def test_other_commands_are_not(line):
    assert not recognizes(shlex.split(line))


def test_the_users_words_stay_as_they_are():
    argv = [*SERVE, "--hicache-ratio", "3", "--served-model-name", "a b; $(c)"]
    assert command(argv) == [*argv, *ADDED, json.dumps(EXTRA_CONFIG)]


@pytest.mark.parametrize(
    "flags", [["--hicache-storage-backend", "file"], ["--hicache-storage-backend=file"]]
)
def test_the_file_back_end_is_replaced(flags):
    assert command([*SERVE, *flags]) == command(SERVE)


def test_adding_kvkeep_twice_changes_nothing():
    assert command(command(SERVE)) == command(SERVE)


def test_the_users_extra_config_is_kept_and_wins():
    own = {"prefetch_threshold": 64, "hicache_storage_pass_prefix_keys": False}
    assert extra_of(EXTRA, json.dumps(own)) == EXTRA_CONFIG | own


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{"dir": "/kv"}'), ("a.toml", 'dir = "/kv"'), ("a.YML", "dir: /kv")],
)
def test_an_extra_config_file_is_merged(tmp_path, name, text):
    (tmp_path / name).write_bytes(f"\ufeff{text}\r\n".encode())
    assert extra_of(f"{EXTRA}=@{tmp_path / name}") == EXTRA_CONFIG | {"dir": "/kv"}


def test_a_secret_never_moves_from_a_file_to_the_command_line(tmp_path):
    (path := tmp_path / "a.toml").write_text('remote = "redis://:secret@host"')
    with pytest.raises(ValueError, match="set KVKEEP_REMOTE instead"):
        command([*SERVE, EXTRA, f"@{path}"])


def test_an_abbreviated_flag_is_merged_too():
    assert extra_of(EXTRA[:-7], '{"dir": "/kv"}') == EXTRA_CONFIG | {"dir": "/kv"}


def test_a_complete_extra_config_file_stays_a_file(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(EXTRA_CONFIG | {"dir": "/kv"}))
    assert command([*SERVE, EXTRA, f"@{path}"])[-1] == f"@{path}"


def test_flags_in_sglangs_config_file_count(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text(f'hicache-storage-backend: file\n{EXTRA[2:]}: \'{{"max_size": "1G"}}\'')
    assert extra_of("--config", str(path)) == EXTRA_CONFIG | {"max_size": "1G"}
    path.write_text("hicache-storage-backend: mooncake")
    with pytest.raises(ValueError, match="'mooncake' already"):
        extra_of("--config", str(path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hicache-storage-backend", "nixl"], "'nixl' already"),
        ([EXTRA, '{"class_name": "Theirs"}'], "'dynamic' already"),
        (["--disable-radix-cache"], "--disable-radix-cache rules out"),
        (["--enable-lmcache"], "--enable-lmcache rules out"),
        ([EXTRA], "needs a value"),
        ([EXTRA, "{oops"], f"cannot read {EXTRA}"),
        ([EXTRA, "[1]"], "must map names to values"),
        ([EXTRA, "@/nowhere.json"], "No such file"),
    ],
)
def test_a_clash_or_a_mistake_is_named(flags, message):
    with pytest.raises(ValueError, match=message):
        command([*SERVE, *flags])


def test_building_the_command_imports_no_engine():
    code = (
        "import sys, kvkeep.engines.sglang.launch; assert not {'torch', 'sglang'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
