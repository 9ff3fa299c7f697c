"""Cuts the blocks that a save is to store into entries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvkeep.arrays import KEY_BYTES, Mask, as_keys, stretches
from kvkeep.cache.job import Lane, Place
from kvkeep.tiers.entry import ENTRY_BYTES, MAX_BLOCKS, Entry
from kvkeep.tiers.tier import Tier

# An entry stays whole for the sake of any one block, which costs a small tier hits.
_ENTRIES_A_TIER, _ENTRIES_IN_THE_LAST = 32, 128  # at least
_SMALL_FILE = 256 << 10  # below this, trailers and trips to the disk cost more


@dataclass
class Pack:
    """An entry to be made from some of a lane's blocks."""

    lane: Lane
    span: slice
    entry: Entry


class Packer:
    def __init__(self, lanes: Sequence[Lane], at: Place, memory: Tier, disk: Tier) -> None:
        self._lanes, self._at = {lane.namespace: lane for lane in lanes}, at
        sizes = [ENTRY_BYTES, *(tier.budget // _ENTRIES_A_TIER for tier in (memory, disk) if tier)]
        if disk:
            sizes.append(max(disk.budget // _ENTRIES_IN_THE_LAST, _SMALL_FILE))
        elif memory:
            sizes.append(memory.budget // _ENTRIES_IN_THE_LAST)
        self._entry_bytes = min(sizes)

    def pack(self, held: Mapping[Lane, Mask]) -> list[Pack]:
        """The blocks that are not `held`, heads first."""
        packs = []
        for lane in self._lanes.values():
            group, before_first = lane.group, self._at.parent ^ as_keys(lane.namespace)
            step = min(max(self._entry_bytes // group.block_bytes, 1), MAX_BLOCKS)
            for missing in stretches(lane.addressed & ~held[lane]):
                for start in missing[::step]:
                    span = slice(start, min(start + step, missing.stop))
                    parent = lane.keys[start - 1] if start else before_first
                    entry = Entry(
                        namespace=lane.namespace,
                        tenant=lane.shelf.tenant,
                        parent=parent.tobytes() or bytes(KEY_BYTES),
                        depth=self._at.tokens + start * group.block_tokens,
                        block_bytes=group.block_bytes,
                        keys=lane.keys[span].tobytes(),
                    )
                    packs.append(Pack(lane, span, entry))
        return sorted(packs, key=lambda pack: pack.entry.depth)

    def pack_of(self, entry: Entry) -> Pack:
        """For one of these entries, or a part that a tier has cut from one."""
        lane = self._lanes[entry.namespace]
        start = (entry.depth - self._at.tokens) // lane.group.block_tokens
        return Pack(lane, slice(start, start + entry.blocks), entry)
