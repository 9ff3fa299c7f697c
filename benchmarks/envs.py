"""Runs scripts in the engines' own environments, with telemetry off and sockets on loopback."""

import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def python(env: str) -> Path:
    """The interpreter of `.envs/ENV`."""
    path = ROOT / ".envs" / env / "bin" / "python"
    if not path.exists():
        raise SystemExit(f"{path} does not exist: run `make .envs/{env}/.ready`")
    return path


def variables(env: str, **extra: str) -> dict[str, str]:
    """What a process in `.envs/ENV` needs. It can import `benchmarks` and `tests`."""
    path = os.pathsep.join([str(python(env).parent), os.environ.get("PATH", os.defpath)])
    # Without cached bytecode, every start of an engine compiles thousands of modules.
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | PRIVATE | {"PATH": path, "PYTHONPATH": str(ROOT)} | extra


def run_script(env: str, module: str, *arguments: object, **extra: str) -> Any:
    """Runs `python -m MODULE` in `.envs/ENV`, and returns the JSON on its last line of output.

    `extra` are further environment variables.
    """
    command = [str(python(env)), "-m", module, *map(str, arguments)]
    done = subprocess.run(
        command, env=variables(env, **extra), capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{module} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
