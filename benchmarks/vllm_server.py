"""A vLLM server on loopback, for benchmarks and tests."""

import json
import os
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from benchmarks import envs

_LONGEST_START = 600  # seconds; the first start in a new environment compiles all of vLLM
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_VARIABLES = {
    "PYTHONPATH": os.pathsep.join(map(str, [envs.ROOT, envs.ROOT / "envs" / "vllm_cpu"])),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
}


class Server:
    """Starts at once. Entering waits until it answers, so that several can start together."""

    def __init__(self, command: list[object], log: Path, **variables: str) -> None:
        port = envs.free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._terminated = False
        options = f"--host 127.0.0.1 --port {port} --enforce-eager --enable-prompt-tokens-details"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), *options.split(), "--served-model-name", "model"],
                env=envs.variables("vllm", **_VARIABLES | variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        self.wait_until_ready()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _LONGEST_START
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), _DIRECT.open(f"{self.url}/health"):
                return
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-12000:]}")

    def terminate(self) -> None:
        """Only once, as a second signal would cut the shutdown short."""
        if not self._terminated:
            self._terminated = True
            self.process.terminate()

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait()

    def open(self, path: str, **body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return _DIRECT.open(request, timeout=300)

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=300) as response:
            return response.read().decode()

    def post(self, path: str, **body: object) -> str:
        with self.open(path, **body) as response:
            return response.read().decode()

    def reset(self, query: str = "") -> bool:
        """Empties vLLM's own prefix cache, unless blocks are in use."""
        return json.loads(self.post(f"/reset_prefix_cache?{query}"))["success"]
