"""One save: from the engine's blocks into the memory tier, and on towards the slower ones."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial

import numpy as np

from kvkeep.arrays import Bytes, Keys
from kvkeep.cache.background.disk_writer import Write
from kvkeep.cache.background.requests import Step
from kvkeep.cache.background.upload import Parcel, Upload
from kvkeep.cache.background.uploads import Uploads
from kvkeep.cache.background.write_behind import Ticket
from kvkeep.cache.job import Lane, Place, batched
from kvkeep.cache.packing import Pack, Packer
from kvkeep.cache.runtime import Runtime
from kvkeep.layout.groups import longest_hit
from kvkeep.metrics.events import Reason
from kvkeep.tiers.entry import Slot
from kvkeep.transfer.mover import Piece

# A wave is reserved in one transaction, and published in one. The first is half, to start soon.
_WAVE_BYTES = 256 << 20

# A slow disk holds the engine's blocks for this long at most; then the rest is dropped.
_GRACE_SECONDS = 5.0
_SLOWEST_DISK = 100e6  # bytes a second


_Copies = list[tuple[Pack, Slot, Future[bool]]]


class Save:
    def __init__(self, runtime: Runtime, lanes: Sequence[Lane], step: Step) -> None:
        self._runtime, self._lanes, self._step = runtime, lanes, step
        self._packer = Packer(lanes, step.at or Place.head(), *runtime.tiers)
        moved = sum(int(lane.addressed.sum()) * lane.group.block_bytes for lane in lanes)
        self._deadline = time.monotonic() + _GRACE_SECONDS + moved / _SLOWEST_DISK
        self._copies: list[Future[bool]] = []
        self._placed: list[Slot] = []

    def run(self) -> int:
        """Returns the leading tokens that are now stored."""
        memory, disk, began = self._runtime.memory, self._runtime.disk, time.monotonic()
        in_memory = {lane: memory.contains(lane.keys) for lane in self._lanes}
        on_disk = {lane: disk.contains(lane.keys) for lane in self._lanes}
        self._kept = {lane: in_memory[lane] | on_disk[lane] for lane in self._lanes}
        packs = self._packer.pack(self._kept)
        held = sum(int(mask.sum()) * lane.group.block_bytes for lane, mask in in_memory.items())
        weight = held + sum(pack.entry.size for pack in packs)
        ticket = Ticket(self._lanes[0].namespace, self._runtime.use(self._step), weight)
        if held:
            memory.touch(ticket.use)

        self._ticket = ticket
        self._to_disk = bool(disk) and self._runtime.write_behind.admit(ticket, self._deadline)
        try:
            if self._to_disk:
                unwritten = (lane.keys[in_memory[lane] & ~on_disk[lane]] for lane in self._lanes)
                self._write_from_memory(np.concatenate(list(unwritten)))
            rest = self._into_memory(packs)
            if self._to_disk:
                self._past_memory(rest)
            if uploads := self._runtime.uploads:
                self._upload(uploads)
        finally:
            wait(self._copies)
            if self._to_disk:
                ticket.over.add_done_callback(partial(_after_writes, self._runtime, self._placed))
                self._runtime.write_behind.finish(ticket)
            else:
                self._runtime.prepare_memory(self._placed)
        if packs and (memory or disk):
            tier = (disk if rest else memory).name
            self._runtime.metrics.time(time.monotonic() - began, ticket.namespace, "save", tier)
        if ticket.dropped:
            lost = (pack for pack in packs if not self._kept[pack.lane][pack.span].all())
            self._runtime.metrics.lose((pack.entry.key() for pack in lost), Reason.DROPPED)
        return longest_hit([lane.group for lane in self._lanes], list(self._kept.values()))

    def _write_from_memory(self, keys: Keys) -> None:
        """Repairs the disk's copy of what only memory holds."""
        memory = self._runtime.memory
        slots = {hit.slot.id: hit.slot for hit in memory.locate(keys)}.values()
        writes = [Write(slot.entry, partial(memory.data, slot), source=slot) for slot in slots]
        self._runtime.write_behind.submit(self._ticket, writes)

    def _into_memory(self, packs: list[Pack]) -> list[Pack]:
        """Returns the packs that memory has no room for."""
        memory = self._runtime.memory
        block_tokens = {lane.namespace: lane.group.block_tokens for lane in self._lanes}
        use = self._ticket.use._replace(insists=True, block_tokens=block_tokens)
        placed = {lane: kept.copy() for lane, kept in self._kept.items()}
        if self._to_disk:
            # Or another process could evict these entries before they are written.
            wait_left = max(self._deadline - time.monotonic(), _GRACE_SECONDS)
            use = use._replace(insists=False, hold_until=time.time_ns() + int(wait_left * 1e9))
        previous: _Copies = []
        sizes = (pack.entry.size for pack in packs)
        for wave in batched(packs, sizes, _WAVE_BYTES, taken=_WAVE_BYTES // 2):
            slots = memory.reserve([pack.entry for pack in wave], use)
            if slots is None and not self._to_disk:
                self._runtime.write_behind.drop(self._ticket)
            copies = self._start_copies(
                [(self._packer.pack_of(slot.entry), slot) for slot in slots or []]
            )
            self._publish(previous)
            previous = copies
            self._placed += slots or []
            for pack, _, _ in copies:
                placed[pack.lane][pack.span] = True
            if not placed[wave[-1].lane][wave[-1].span.stop - 1]:
                self._publish(previous)
                return self._packer.pack(placed)
        self._publish(previous)
        return []

    def _start_copies(self, placed: list[tuple[Pack, Slot]]) -> _Copies:
        memory, threads = self._runtime.memory, self._runtime.copiers.count
        copies: _Copies = []
        for lane in self._lanes:
            if own := [(pack, slot) for pack, slot in placed if pack.lane is lane]:
                sizes = [pack.entry.size for pack, _ in own]
                for batch in batched(own, sizes, lane.batch_bytes(sum(sizes), threads)):
                    copy = self._copy([(pack, partial(memory.data, slot)) for pack, slot in batch])
                    copies += [(pack, slot, copy) for pack, slot in batch]
        copies.sort(key=lambda copy: copy[0].entry.depth)
        if self._to_disk and copies:
            writes = [Write(s.entry, partial(memory.data, s), copy, s) for _, s, copy in copies]
            self._runtime.write_behind.submit(self._ticket, writes)
        return copies

    def _publish(self, copies: _Copies) -> None:
        memory = self._runtime.memory
        filled = [(pack, slot) for pack, slot, copy in copies if copy.result()]
        memory.release([slot for _, slot, copy in copies if not copy.result()])
        if not memory.publish([slot for _, slot in filled]):
            filled = []
        if len(filled) < len(copies):
            self._runtime.write_behind.drop(self._ticket)
        for pack, _ in filled:
            self._kept[pack.lane][pack.span] = True

    def _past_memory(self, packs: list[Pack]) -> None:
        """Sends packs to disk through staging buffers. They count as kept once they are written."""
        staged = []
        for pack in packs:
            if self._ticket.full:
                break
            try:
                staged.append((pack, self._stage(pack)))
            except TimeoutError as error:
                self._runtime.faults.report("saves are dropped", error)
                self._runtime.write_behind.drop(self._ticket)
                break
        wait([written for _, written in staged], self._deadline - time.monotonic())
        for pack, written in staged:
            self._kept[pack.lane][pack.span] = written.done() and written.result()

    def _stage(self, pack: Pack) -> Future[bool]:
        buffer, give_back = self._take_staging(pack)
        write = Write(pack.entry, lambda: buffer, self._copy([(pack, lambda: buffer)]))
        written = write.written
        written.add_done_callback(lambda _: give_back())
        self._runtime.write_behind.submit(self._ticket, [write])
        return written

    def _upload(self, uploads: Uploads) -> None:
        drop = partial(self._runtime.write_behind.drop, self._ticket)
        if self._runtime.memory or self._runtime.disk:
            # Another rank uploads a lane that has no mover. The queue must keep no tensors alive.
            own = {lane: kept for lane, kept in self._kept.items() if lane.mover and kept.any()}
            if own:
                uploads.submit({replace(ln, mover=None, fence=None): own[ln] for ln in own}, drop)
            return
        upload = uploads.send(
            {lane: np.ones(len(lane.keys), bool) for lane in self._lanes}, self._parcels
        )
        self._kept = upload.stored
        if any((lane.addressed & ~kept).any() for lane, kept in self._kept.items()):
            drop()

    def _parcels(self, upload: Upload) -> Iterator[Parcel]:
        """With no local tier to wait in, blocks go from the engine through staging buffers."""
        self._kept = upload.stored
        for pack in self._packer.pack(self._kept):
            try:
                yield self._parcel(pack)
            except TimeoutError as error:
                self._runtime.faults.report("saves are dropped", error)
                return

    def _parcel(self, pack: Pack) -> Parcel:
        buffer, give_back = self._take_staging(pack)
        rows = pack.entry.rows(buffer) if self._copy([(pack, lambda: buffer)]).result() else None
        return Parcel(pack.lane, pack.entry, lambda: rows, done=give_back)

    def _take_staging(self, pack: Pack) -> tuple[Bytes, Callable[[], None]]:
        return self._runtime.write_staging.take(pack.entry.size, self._deadline - time.monotonic())

    def _copy(self, targets: list[tuple[Pack, Callable[[], Bytes]]]) -> Future[bool]:
        self._copies.append(self._runtime.copiers.submit(self._gather, targets))
        return self._copies[-1]

    def _gather(self, targets: list[tuple[Pack, Callable[[], Bytes]]]) -> bool:
        lane, pieces = targets[0][0].lane, []
        try:
            for pack, target in targets:
                data = target()
                rows = pack.entry.rows(data)
                data[rows.size :] = 0  # or another prompt's bytes would reach the disk as padding
                pieces.append(Piece(lane.table[pack.span], rows))
            lane.gather(pieces)
        except (OSError, RuntimeError) as error:  # torch raises the latter for a device's faults
            self._runtime.faults.report("cannot copy blocks out of the engine", error)
            return False
        return True


def _after_writes(runtime: Runtime, placed: list[Slot], _: object) -> None:
    runtime.memory.let_go([slot.id for slot in placed])
    runtime.prepare_memory(placed)
