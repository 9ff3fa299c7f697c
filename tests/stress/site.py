"""Where a run takes place: a small disk that can fill, shared memory, and a remote."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from kvkeep.tiers.memory import arena

_UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
_INSIDE = "STRESS_HAS_OWN_MOUNTS"


class Site(NamedTuple):
    store: Path
    shared_memory: Path
    filler: Path | None
    """A file beside the store that may take all its disk, if that is the run's own."""
    server: servers.Process
    port: int

    @property
    def remote(self):
        return f"redis://{servers.HOST}:{self.port}?timeout=1s"


def can_mount():
    """Any user can, in a namespace of their own, unless a container or the kernel forbids it."""
    if not shutil.which(_UNSHARE[0]):
        return False
    command = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    return not subprocess.run(command, capture_output=True, check=False).returncode


def restart_with_own_mounts():
    if _INSIDE not in os.environ and can_mount():
        os.execvpe(_UNSHARE[0], [*_UNSHARE, *sys.orig_argv], os.environ | {_INSIDE: "1"})


@contextmanager
def prepared(*, valkey):
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stress-")))
        for name in [name for name in os.environ if name.startswith("KVKEEP_")]:
            del os.environ[name]
        os.environ["XDG_CONFIG_HOME"] = str(root)
        shared = tempfile.TemporaryDirectory(prefix="stress-", dir=arena.ROOT)
        arena.ROOT = Path(stack.enter_context(shared))
        (disk := root / "disk").mkdir()
        if own_disk := _INSIDE in os.environ:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)

        # Bound for the whole run, so that nobody else gets the port while the server is down.
        holder = stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((servers.HOST, 0))
        port = holder.getsockname()[1]
        server = servers.Process(_command(port, valkey), root, lambda: _is_listening(port))
        server.start()
        stack.callback(server.kill)
        yield Site(disk / "store", arena.ROOT, disk / "filler" if own_disk else None, server, port)


def _command(port, valkey):
    if not valkey:
        return [sys.executable, "-I", Path(__file__).with_name("server.py"), port]
    limits = ["--save", "", "--maxmemory", "48mb", "--maxmemory-policy", "volatile-lru"]
    return [servers.BIN / "valkey-server", "--bind", servers.HOST, "--port", port, *limits]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((servers.HOST, port)) == 0
