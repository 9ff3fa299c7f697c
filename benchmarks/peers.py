"""Contenders that run in processes of their own, each in the environment that it needs."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, Any

from benchmarks import envs
from benchmarks.cases import Case
from benchmarks.contest import Round
from benchmarks.limits import THREADS

KVKEEP, LMCACHE, SGLANG = "kvkeep", "LMCache", "SGLang"
LMCACHE_LENT_A_COPIER = "LMCache lent a copier"


class Host:
    """A script that calls `crew.serve`. It sits idle between its turns."""

    def __init__(self, name: str, connection: Connection, log: IO[str]) -> None:
        self._name, self._connection, self._log = name, connection, log
        self._started = False

    def wait_until_ready(self) -> None:
        if not self._started:
            self._started = True
            self._answer()

    @contextmanager
    def rounds(self, case: Case, *arguments: object) -> Iterator[dict[str, Round]]:
        self.wait_until_ready()
        yield {name: partial(self._ask, name) for name in self._ask((case, *arguments))}
        self._ask(None)

    def _ask(self, message: object) -> Any:
        self._connection.send(message)
        return self._answer()

    def _answer(self) -> Any:
        try:
            return self._connection.recv()
        except EOFError:
            self._log.seek(0)
            raise RuntimeError(f"{self._name} failed:\n{self._log.read()[-4000:]}") from None


def kvkeep() -> AbstractContextManager[Host]:
    return _host(sys.executable, dict(os.environ), "kvkeep_contender")


def lmcache(tier: str, size: int) -> AbstractContextManager[Host]:
    """`tier` is "memory", "disk" or a remote's URL, and `size` that of the pool in memory."""
    variables = envs.variables("vllm", OMP_NUM_THREADS=str(THREADS), LMCACHE_LOG_LEVEL="ERROR")
    return _host(envs.python("vllm"), variables, "lmcache_contender", tier, size)


def lmcache_command(port: int, http_port: int, size: int, adapter: dict | None) -> list[str]:
    """Its server, with a pool of `size` bytes and perhaps an `adapter` for a slower tier."""
    command = (
        f"lmcache server --host 127.0.0.1 --port {port} --http-host 127.0.0.1"
        f" --http-port {http_port} --l1-size-gb {size / 2**30} --no-l1-use-lazy"
        " --eviction-policy LRU --supported-transfer-mode engine_driven"
        f" --shm-name lmcache_{port} --disable-observability"
    ).split()
    return command + (["--l2-adapter", json.dumps(adapter)] if adapter else [])


def sglang() -> AbstractContextManager[Host]:
    return _host(envs.python("sglang"), envs.variables("sglang"), "sglang_contender")


@contextmanager
def _host(python: object, variables: dict[str, str], script: str, *arguments: object) -> Iterator:
    own, theirs = socket.socketpair()
    command = [python, "-m", f"benchmarks.{script}", theirs.fileno(), *arguments]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(
            list(map(str, command)),
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
        ),
        Connection(own.detach()) as connection,
    ):
        theirs.close()
        yield Host(script, connection, log)
