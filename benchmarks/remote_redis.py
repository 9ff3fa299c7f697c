"""Valkey.

The headline is saved until `flush` returns, and loaded by another store. The server runs on
loopback, on the same cores. The limit is a bare client, which neither checksums nor copies to or
from an engine's blocks: here that work takes cores from the server.
"""

import redis

from benchmarks import servers
from benchmarks.remotes import throughput
from benchmarks.report import Cell
from benchmarks.workload import Workload


def run() -> list[Cell]:
    with servers.valkey() as server, redis.Redis.from_url(server.url) as client:
        return throughput(
            "Redis", server, Workload(), 1 << 20, client.set, lambda n: len(client.get(n))
        )
