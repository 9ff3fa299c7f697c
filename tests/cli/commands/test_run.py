import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvkeep.cli import main

KVKEEP = [sys.executable, "-m", "kvkeep"]


def run(*arguments):
    return CliRunner().invoke(main, ["run", *arguments])


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Puts a shell script on the path as `vllm`."""

    def install(script):
        (tmp_path / "vllm").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "vllm").chmod(0o700)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def test_the_engine_gets_the_users_words_as_they_are_and_sets_the_exit_status(engine):
    engine('printf "%s\\n" "$@"; exit 7')
    words = ["serve", "my model; $(date)", "--help", "--print", "--", ""]
    done = subprocess.run([*KVKEEP, "run", "vllm", *words], capture_output=True, check=False)
    assert done.returncode == 7
    assert done.stdout.decode().splitlines()[: len(words)] == words


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_the_engine_becomes_the_process_and_gets_its_signals(engine, number):
    engine("echo $$; exec sleep 30")
    with subprocess.Popen(
        [*KVKEEP, "run", "vllm", "serve", "m"], stdout=subprocess.PIPE
    ) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
    assert process.returncode == -number


def test_print_shows_a_command_that_a_shell_reads_back():
    words = shlex.split(run("--print", "vllm", "serve", "it's mine", "--port", "1").output)
    assert words[:6] == ["vllm", "serve", "it's mine", "--port", "1", "--kv-transfer-config"]
    assert json.loads(words[6])["kv_connector"] == "KVKeepConnector"


def test_sglang_gets_its_own_settings():
    result = run("--print", "python", "-m", "sglang.launch_server", "--model-path", "m")
    assert "KVKeepStorage" in result.output


def test_it_starts_without_torch_or_an_engine():
    command = [sys.executable, "-X", "importtime", "-m", "kvkeep", "run", "--print"]
    done = subprocess.run([*command, "vllm", "serve"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "vllm", "sglang"}


def test_disabled_it_adds_nothing(monkeypatch):
    monkeypatch.setenv("KVKEEP_DISABLE", "1")
    assert run("--print", "vllm", "serve", "m").output == "vllm serve m\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Missing argument"),
        (("vllm", "chat"), "does not start a server"),
        (("vllm", "serve", "--kv-transfer-config", "{}"), "--kv-transfer-config chooses"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = run("--print", *arguments)
    assert result.exit_code == 2
    assert message in result.output


def test_a_bad_setting_is_named_before_the_engine_starts(monkeypatch):
    monkeypatch.setenv("KVKEEP_MEMORY", "lots")
    assert "KVKEEP_MEMORY: 'lots'" in run("--print", "vllm", "serve", "m").output


def test_a_missing_engine_ends_as_in_a_shell(tmp_path):
    command = [*KVKEEP, "run", tmp_path / "vllm", "serve"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 127
    assert "cannot run" in done.stderr
