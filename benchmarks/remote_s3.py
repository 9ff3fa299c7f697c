"""S3.

The same with SeaweedFS, and 2,048 tokens.
"""

import obstore

from benchmarks import servers
from benchmarks.remotes import throughput
from benchmarks.report import Cell, sized
from benchmarks.workload import Workload


def run() -> list[Cell]:
    with servers.seaweedfs(by_host=True) as server:
        bucket = servers.bare_bucket(server.url)

        def put(name: str, value: memoryview) -> None:
            bucket.put(name, obstore.Bytes(value), use_multipart=False)

        def get(name: str) -> int:
            return len(bucket.get(name).bytes())

        return throughput("S3", server, Workload(sized(2048, 512)), 8 << 20, put, get)
