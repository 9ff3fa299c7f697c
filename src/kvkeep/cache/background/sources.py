"""The tiers that a load must wait for, as `read_through` sees them."""

from abc import ABC, abstractmethod

from kvkeep.arrays import Bytes, Mask
from kvkeep.cache.part import Part
from kvkeep.tiers.disk.tier import DiskTier
from kvkeep.tiers.entry import ENTRY_BYTES
from kvkeep.tiers.memory.staging import Staging
from kvkeep.tiers.remote.tier import RemoteTier
from kvkeep.workers import Workers

_STAGING_BYTES = 64 << 20
_READS_IN_FLIGHT = 4
_DISK_PATIENCE = 5.0  # seconds


class Source(ABC):
    """Each has threads and buffers of its own, so that a slow one never holds back another."""

    def __init__(self, tier: DiskTier | RemoteTier, threads: int) -> None:
        self.tier, self.readers = tier, Workers("read", threads)
        self.staging = Staging(_STAGING_BYTES)

    @abstractmethod
    def read(self, part: Part, data: Bytes) -> bytes | None:
        """Fills `data` with the part's whole entry, and returns the proof for `verify`."""

    def verify(self, part: Part, data: Bytes, proof: bytes) -> Mask:
        return self.tier.verify(part.slot, data, proof)

    @abstractmethod
    def patience(self, elapsed: float, arrived: int, total: int) -> float:
        """The seconds left for another read to complete, when `arrived` of `total` bytes have."""

    @abstractmethod
    def give_up(self) -> None: ...

    def close(self) -> bool:
        """Says whether every reader has ended."""
        ended = self.readers.stop(timeout=1)
        self.staging.region.close()
        return ended


class DiskSource(Source):
    tier: DiskTier

    def __init__(self, tier: DiskTier) -> None:
        super().__init__(tier, _READS_IN_FLIGHT if tier.wanted else 0)

    def read(self, part: Part, data: Bytes) -> bytes | None:
        return self.tier.read(part.slot, data)

    def patience(self, elapsed: float, arrived: int, total: int) -> float:
        return _DISK_PATIENCE

    def give_up(self) -> None:
        self.tier.report_stall()


class RemoteSource(Source):
    tier: RemoteTier

    def __init__(self, tier: RemoteTier) -> None:
        super().__init__(tier, tier.link.backend.streams)

    def read(self, part: Part, data: Bytes) -> bytes | None:
        return self.tier.read(part.lane.shelf, part.slot, data, part.row)

    def patience(self, elapsed: float, arrived: int, total: int) -> float:
        under_way = self.readers.count * ENTRY_BYTES
        return self.tier.link.allowance(min(arrived + under_way, total)) - elapsed

    def give_up(self) -> None:
        self.tier.link.fail(TimeoutError("a load is behind its deadline"))
