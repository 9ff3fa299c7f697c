"""How the disk tier accounts for its bytes."""

from kvkeep.tiers.entry import Slot
from kvkeep.tiers.format import files
from kvkeep.tiers.records.folder import Folder


class Quota:
    """The disk's `Space`: a sum of file sizes."""

    def __init__(self, folder: Folder, budget: int, used: int | None) -> None:
        self._folder, self.state = folder, used or 0
        # On a disk that others have filled, new entries replace old ones but take no more.
        self._limit = min(budget, self.state + folder.room())

    @property
    def exceeded(self) -> bool:
        return self.state > self._limit

    def take(self, size: int) -> int | None:
        if self.state + file_size(size) > self._limit:
            return None
        self.state += file_size(size)
        return 0

    def give(self, slot: Slot) -> None:
        # Inside the transaction, so that no kill leaves an entry that the ledger does not count.
        self._folder.retire(slot.id)
        self.state -= file_size(slot.size)

    def scrap(self, size: int) -> int:
        return 0  # files leave no holes

    def could_hold(self, size: int) -> bool:
        return file_size(size) <= self._limit

    def charge(self, slot: Slot) -> None:
        self.state += file_size(slot.size)

    def refund(self, size: int) -> None:
        self.state -= size


def file_size(entry_size: int) -> int:
    return entry_size + files.TRAILER_BYTES
