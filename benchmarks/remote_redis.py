"""Saves to Valkey until `flush` returns, and loads by another store."""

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
