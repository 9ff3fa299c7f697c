"""Valkey and Redis, as one server or as a Cluster, through redis-py."""

import logging
import socket
import ssl
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvkeep.arrays import Bytes
from kvkeep.tiers.remote.address import Address
from kvkeep.tiers.remote.backend import Backend, Listed, RefusedError

log = logging.getLogger("kvkeep")

# Servers are fastest near 1 MiB. A full MiB, with its header, would take 1.25 from their allocator.
_VALUE_BYTES = (1 << 20) - 64
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_MOST_CONNECTIONS = 1024  # never reached: each thread holds one at most

_Command = tuple[Any, ...]
"""Its second element is a key."""


class Valkey(Backend):
    batch = 1 << 16
    streams = 16

    def __init__(self, address: Address, timeout: float) -> None:
        database = address.path.strip("/") or "0"
        if not (address.host and database.isdecimal()):
            raise ValueError("write it as redis://[[user]:password@]host[:port][/database]")
        self._address, self._database = address, int(database)
        self.lifetime = address.seconds("expire", "24h")
        self._expire = max(int(self.lifetime * 1000), 1)
        self._options: dict[str, Any] = {
            "host": address.host,
            "port": address.port or 6379,
            "username": address.user or None,
            "password": address.password or None,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "max_connections": _MOST_CONNECTIONS,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,  # has no messages but replies, which `read` relies on
        }
        if address.scheme in ("rediss", "valkeys"):
            given = [name for name in _TLS_OPTIONS if name in address.options]
            self._options |= {"ssl": True} | {name: address.options.pop(name) for name in given}
        else:
            # Saves a new connection a round trip. Under TLS, that one reads the session tickets.
            self._options["driver_info"] = None
        address.refuse_other_options(f"timeout, expire and, with TLS, {', '.join(_TLS_OPTIONS)}")
        self._seed = redis.Redis(db=self._database, **self._options)
        self._cluster: Any = None
        self._met = False

    def connect(self) -> None:
        with self._translating():
            if self._cluster:  # any node will do, should the one in the URL be gone
                self._cluster.nodes_manager.initialize()
                self._ask([(node, ("PING",)) for node in self._nodes()])
                return
            info: Any = self._seed.info()
            if info.get("cluster_enabled"):
                if self._database:  # Valkey 9 has them there, but the client would use the first
                    raise RefusedError("on a Cluster, leave the database out of the URL")
                self._cluster = redis.RedisCluster(
                    dynamic_startup_nodes=True, require_full_coverage=False, **self._options
                )
        if not self._met and info.get("maxmemory") == 0:
            log.warning(
                "kvkeep: %s has no memory limit, so only expiry bounds it: "
                "set its maxmemory, with maxmemory-policy volatile-lru",
                self._address,
            )
        self._met = True

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        keys = list(map(_key, names))
        by_slot = defaultdict(list)
        for key in keys:
            by_slot[key[: key.index("}")] if self._cluster else ""].append(key)
        replies = self._run([("MGET", *own) for own in by_slot.values()])
        found = {
            key: value
            for own, values in zip(by_slot.values(), replies, strict=True)
            for key, value in zip(own, values, strict=True)
            if value
        }
        return list(map(found.get, keys))

    def put(self, notes: Sequence[tuple[str, bytes]]) -> list[None]:
        self._run([("SET", _key(name), note, "PX", self._expire) for name, note in notes])
        return [None] * len(notes)

    def read(self, name: str, data: Bytes, trailer: Bytes) -> bool:
        values = _values(name, data, trailer)
        with self._translating(), _connection(self._node(_key(name))) as connection:
            connection.send_packed_command(connection.pack_commands([("GET", k) for k in values]))
            # redis-py's parsers would copy each value three times, and hold the GIL for it.
            with connection._sock.makefile("rb") as replies:
                whole = all(_receive(replies, value) for value in values.values())
            if not whole:
                connection.disconnect()  # rather than read the other replies
            return whole

    def write(self, name: str, data: Bytes, trailer: Bytes) -> None:
        values = _values(name, data, trailer).items()
        self._run([("SET", key, value.data, "PX", self._expire) for key, value in values])

    def keep(self, items: Sequence[Listed]) -> list[bool]:
        keys = [_value_keys(item.name, item.size) for item in items]
        kept = iter(self._run([("PEXPIRE", key, self._expire) for own in keys for key in own]))
        return [sum(next(kept) for _ in own) == len(own) for own in keys]

    def scan(self, folder: str) -> Iterator[list[Listed]]:
        for node in self._nodes():
            cursor = None
            while cursor != b"0":
                command = ("SCAN", cursor or 0, "MATCH", f"{{{folder}/*", "COUNT", 4096)
                [(cursor, keys)] = self._ask([(node, command)])
                names = (key.decode(errors="replace")[1:].replace("}", "") for key in keys)
                yield list(map(Listed, names, self._ask([(node, ("STRLEN", k)) for k in keys])))

    def delete(self, names: Sequence[str]) -> None:
        self._run([("UNLINK", _key(name)) for name in names])

    def close(self) -> None:
        for client in filter(None, (self._seed, self._cluster)):
            client.close()

    def _nodes(self) -> list[Any]:
        if not self._cluster:
            return [self._seed]
        return list(map(self._cluster.get_redis_connection, self._cluster.get_primaries()))

    def _node(self, key: str) -> Any:
        if not self._cluster:
            return self._seed
        return self._cluster.get_redis_connection(self._cluster.get_node_from_key(key))

    def _run(self, commands: Sequence[_Command]) -> list[Any]:
        with self._translating():
            return self._ask([(self._node(command[1]), command) for command in commands])

    def _ask(self, commands: Sequence[tuple[Any, _Command]]) -> list[Any]:
        """One round trip: every node has all its commands before any reply is read."""
        by_node = defaultdict(list)
        for node, command in commands:
            by_node[node].append(command)
        with self._translating(), ExitStack() as stack:
            connections = {node: stack.enter_context(_connection(node)) for node in by_node}
            for node, connection in connections.items():
                connection.send_packed_command(connection.pack_commands(by_node[node]))
            return [connections[node].read_response() for node, _ in commands]

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, redis.exceptions.RedisClusterException) as error:
            # A server that does not know a command quotes its arguments.
            text = str(error).partition(", with args")[0]
            if isinstance(error, redis.AuthenticationError):
                raise RefusedError(f"check the user and password in the URL: {text}") from None
            if isinstance(error, redis.TimeoutError):
                raise TimeoutError(text) from None
            raise (RefusedError if _is_final(error) else ConnectionError)(text) from None


def _is_final(error: Exception) -> bool:
    if isinstance(cause := error.__context__, socket.gaierror):
        return cause.errno == socket.EAI_NONAME
    errors = redis.exceptions
    passing = errors.AskError | errors.ClusterDownError | errors.TryAgainError
    return isinstance(cause, ssl.SSLCertVerificationError | FileNotFoundError) or (
        isinstance(error, errors.ResponseError | errors.InvalidResponse)
        and not isinstance(error, passing)
    )


@contextmanager
def _connection(node: Any) -> Iterator[Any]:
    connection = node.connection_pool.get_connection()
    try:
        yield connection
    except BaseException:
        connection.disconnect()  # replies may be left unread
        raise
    finally:
        node.connection_pool.release(connection)


def _receive(replies: BufferedReader, value: Bytes) -> bool:
    header = replies.readline(1024)
    if not header.startswith(b"$"):
        raise ConnectionError(f"it answers {header.strip()!r}" if header else "the server hung up")
    if header != b"$%d\r\n" % len(value):
        return False
    if replies.readinto(value.data) < len(value) or replies.read(2) != b"\r\n":
        raise ConnectionError("the server hung up")
    return True


def _key(name: str) -> str:
    """Braces choose the Cluster slot. A lookup's notes share 16, so it takes 16 commands."""
    end = name.rindex("/") - 1 if name.endswith(".post") else name.rindex(".")
    return f"{{{name[:end]}}}{name[end:]}"


def _value_keys(name: str, size: int) -> list[str]:
    """The key of a note or a trailer, then those of the data."""
    key = _key(name)
    return [key, *(f"{key}:{start // _VALUE_BYTES}" for start in range(0, size, _VALUE_BYTES))]


def _values(name: str, data: Bytes, trailer: Bytes) -> dict[str, Bytes]:
    pieces = (data[start : start + _VALUE_BYTES] for start in range(0, len(data), _VALUE_BYTES))
    return dict(zip(_value_keys(name, len(data)), (trailer, *pieces), strict=True))
