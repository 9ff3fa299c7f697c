"""Real servers from `.envs/servers`, on loopback, for tests and benchmarks."""

import json
import math
import queue
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import obstore

from benchmarks.envs import ROOT

HOST = "127.0.0.1"
BIN = ROOT / ".envs/servers/bin"
AWS = {
    "AWS_ACCESS_KEY_ID": "kvkeep",
    "AWS_SECRET_ACCESS_KEY": "a-secret-for-tests",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
BUCKET = "kvkeep"


class Process:
    """A server that can be paused, killed and started again on the same ports."""

    def __init__(self, command: list[object], folder: Path, ready: Callable[[], object]) -> None:
        self._command, self._folder, self._ready = list(map(str, command)), folder, ready
        if not Path(self._command[0]).exists():
            raise SystemExit(f"{self._command[0]} does not exist: run `make .envs/servers/.ready`")

    def start(self) -> None:
        with (self._folder / "log").open("a") as log:
            self._child = subprocess.Popen(
                self._command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            wait_for(lambda: self._child.poll() is not None or self._ready())
            if self._child.poll() is not None:
                raise RuntimeError((self._folder / "log").read_text()[-2000:])
        except BaseException:
            self.kill()
            raise

    @property
    def pid(self) -> int:
        return self._child.pid

    def pause(self) -> None:
        self._child.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._child.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()


@dataclass
class Server:
    url: str
    ports: list[int]
    processes: list[Process]
    flush: Callable[[], object]
    ready: Callable[[], bool] = lambda: True
    """Whether processes that have started are also serving."""

    def with_options(self, options: str) -> str:
        return f"{self.url}{'&' if '?' in self.url else '?'}{options}"

    def wait(self) -> None:
        wait_for(self.ready)

    def each(self, action: Callable[[Process], None]) -> None:
        for process in self.processes:
            action(process)


def cli(port: int, *arguments: object, commands: str = "") -> str:
    command = [BIN / "valkey-cli", "-h", HOST, "-p", port, *arguments]
    done = subprocess.run(
        list(map(str, command)), input=commands, capture_output=True, text=True, check=False
    )
    return done.stdout


@contextmanager
def valkey(*options: object, tls: bool = False) -> Iterator[Server]:
    [port] = _free_ports(1)
    listening = ["--port", 0, "--tls-port", port] if tls else ["--port", port]
    with _valkey(port, [*listening, *options]) as process:
        url = f"{'rediss' if tls else 'redis'}://{HOST}:{port}"
        yield Server(url, [port], [process], lambda: cli(port, "flushall"))


@contextmanager
def valkey_cluster() -> Iterator[Server]:
    *ports, bus_a, bus_b, bus_c = _free_ports(6)
    with ExitStack() as stack:
        processes = []
        for port, bus in zip(ports, (bus_a, bus_b, bus_c), strict=True):
            options = ["--port", port, "--cluster-enabled", "yes", "--cluster-port", bus]
            processes.append(stack.enter_context(_valkey(port, options)))
        cli(ports[0], "--cluster", "create", *(f"{HOST}:{p}" for p in ports), "--cluster-yes")
        server = Server(
            f"redis://{HOST}:{ports[0]}",
            ports,
            processes,
            flush=lambda: [cli(port, "flushall") for port in ports],
            ready=lambda: all("cluster_state:ok" in cli(port, "cluster", "info") for port in ports),
        )
        server.wait()
        yield server


@contextmanager
def seaweedfs(*, by_host: bool = False) -> Iterator[Server]:
    """`by_host` is for clients that name a bucket only in the host: 127.0.0.1 is bucket 127."""
    parts = [
        f"{p}.port{kind}" for p in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = dict(zip(parts, _free_ports(len(parts)), strict=True))
    endpoint = f"http://{'localhost' if by_host else HOST}:{ports['s3.port']}"
    keys = {"accessKey": AWS["AWS_ACCESS_KEY_ID"], "secretKey": AWS["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "kvkeep", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    url = f"s3://{HOST[:3] if by_host else BUCKET}?endpoint={endpoint}"
    bucket = bare_bucket(url)

    def ready() -> bool:
        with suppress(obstore.exceptions.BaseError, OSError):
            # The first write makes the bucket. The next ones wait while its volumes are added.
            for _ in range(4):
                bucket.put("ready", bytes(1 << 20))
            return True
        return False

    def flush() -> None:
        for page in bucket.list(chunk_size=1000):
            bucket.delete([item["path"] for item in page])

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [
            *(BIN / "weed", "server", "-s3", f"-dir={folder}", "-s3.config=s3.json"),
            *(f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
            *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=4096", "-volume.max=64"),
            *("-master.raftHashicorp", "-master.electionTimeout=1s", "-filer.maxMB=16"),
            *(["-s3.domainName=0.0.1"] if by_host else []),
            *(f"-{part}={port}" for part, port in ports.items()),
        ]
        with ExitStack() as stack:
            for port in ports.values():  # a killed server leaves these behind
                stack.callback(_remove, f"seaweedfs-*-grpc-{port}.sock")
            process = stack.enter_context(_running(Process(command, Path(folder), ready)))
            yield Server(url, [ports["s3.port"]], [process], flush)


def bare_bucket(url: str) -> obstore.store.S3Store:
    name, _, endpoint = url.removeprefix("s3://").partition("?endpoint=")
    return obstore.store.S3Store(
        name,
        endpoint=endpoint,
        access_key_id=AWS["AWS_ACCESS_KEY_ID"],
        secret_access_key=AWS["AWS_SECRET_ACCESS_KEY"],
        unsigned_payload=True,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )


@contextmanager
def delayed(port: int, seconds: float, rate: float = math.inf) -> Iterator[int]:
    """A port that leads to `port`, and adds `seconds` to every round trip.

    All its connections share `rate` bytes a second.
    """
    turn, free_at = threading.Lock(), 0.0
    sockets = [listener := socket.create_server((HOST, 0), backlog=256)]

    def receive(source: socket.socket, held: queue.SimpleQueue) -> None:
        nonlocal free_at
        with suppress(OSError):
            while chunk := source.recv(1 << 20):
                with turn:
                    free_at = max(free_at, time.monotonic()) + len(chunk) / rate
                    held.put((free_at + seconds / 2, chunk))
        held.put(None)

    def send(target: socket.socket, held: queue.SimpleQueue) -> None:
        with suppress(OSError):
            for due, chunk in iter(held.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    def accept() -> None:
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection((HOST, port))
                sockets.extend(pair)
                for source, target in (pair, pair[::-1]):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    held = queue.SimpleQueue()
                    threading.Thread(target=receive, args=(source, held), daemon=True).start()
                    threading.Thread(target=send, args=(target, held), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    try:
        yield listener.getsockname()[1]
    finally:
        for own in sockets:
            with own, suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)


def wait_for(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.05)


@contextmanager
def _valkey(port: int, options: list[object]) -> Iterator[Process]:
    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    bounded = ["--maxmemory", "3gb", "--maxmemory-policy", "volatile-lru"]
    command = [BIN / "valkey-server", "--bind", HOST, "--save", "", *bounded, *options]
    with (
        tempfile.TemporaryDirectory() as folder,
        _running(Process(command, Path(folder), listening)) as process,
    ):
        yield process


@contextmanager
def _running(process: Process) -> Iterator[Process]:
    process.start()
    try:
        yield process
    finally:
        process.kill()


def _remove(pattern: str) -> None:
    for path in Path("/tmp").glob(pattern):
        path.unlink()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in held]
