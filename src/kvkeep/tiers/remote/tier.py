"""The remote tier. Here a remote's fault turns into a miss."""

import itertools
import math
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np

from kvkeep.arrays import KEY_BYTES, Bytes, Keys, Mask
from kvkeep.faults import Faults
from kvkeep.metrics.events import Reason
from kvkeep.tiers.entry import Entry, Slot
from kvkeep.tiers.format.compression import Compression
from kvkeep.tiers.format.files import TRAILER_BYTES
from kvkeep.tiers.format.scratch import scratch
from kvkeep.tiers.format.seal import Seal
from kvkeep.tiers.remote import names, signposts
from kvkeep.tiers.remote.backend import Listed
from kvkeep.tiers.remote.budget import Budget
from kvkeep.tiers.remote.link import Link
from kvkeep.tiers.remote.names import Shelf
from kvkeep.tiers.remote.recent import Recent
from kvkeep.tiers.remote.search import Search, rounds

_PAGE_SECONDS = 30.0  # for a page of a listing, or its deletion
_DELETED_AT_ONCE = 1000


class RemoteTier:
    """An entry gets a random id, and is found only once signposts list it."""

    name = "remote"

    def __init__(self, url: str, seal: Seal, faults: Faults, compress: bool | None = None) -> None:
        """Raises ValueError for a URL or a password that is wrong."""
        self.link, self._seal, self._faults = Link(url, faults), seal, faults
        self._backend, self._metrics = self.link.backend, faults.metrics
        self._compression = Compression(self.name, compress)
        self._budget = Budget(self._backend.budget) if self._backend.budget else None
        self._seen: Recent[bytes, Slot] = Recent(60)  # by the key of each block
        self._kept: Recent[str, bool] = Recent(min(60, self._backend.lifetime / 10))
        self._lost: Recent[int, bool] = Recent(3600)

    def find(
        self,
        searches: Sequence[Search],
        *,
        recall: bool = False,
        thorough: bool = False,
        patience: float = math.inf,
    ) -> bool:
        """Says whether the remote answered. To `recall` is to trust what was seen a moment ago."""
        if not self.link.up:
            return False
        began, known = time.monotonic(), set[int]()
        for search in searches if recall else ():
            seen = filter(None, self._seen.get(_each(search.keys[search.sought])))
            self._learn(search, list({slot.id: slot for slot in seen}.values()), known)
        try:
            for probes in rounds(searches, batched=self._backend.batch > 1, thorough=thorough):
                self._probe(probes, known, began, patience)
        except OSError as error:
            if isinstance(error, TimeoutError):
                lacking = (search.keys[search.sought & ~search.found] for search in searches)
                self._metrics.lose(
                    (keys[:1].tobytes() for keys in lacking if len(keys)), Reason.TOO_SLOW
                )
            return False
        if any(search.asked.any() for search in searches):
            namespace = searches[0].shelf.namespace
            self._metrics.time(time.monotonic() - began, namespace, "lookup", self.name)
        return True

    def unseen(self, keys: Keys) -> set[bytes]:
        """The keys that are not known to be on the remote."""
        each = _each(keys)
        return {key for key, slot in zip(each, self._seen.get(each), strict=True) if not slot}

    def read(self, shelf: Shelf, slot: Slot, data: Bytes, row: int) -> bytes | None:
        """Fills `data`, which is not to be trusted until `verify` has seen the result.

        `row` is the first block that is wanted, at which a hit ends if this fails.
        """
        stored, trailer = data[: slot.size], scratch("trailer", TRAILER_BYTES)
        try:
            with self._compression.reads.timing(len(stored)):
                found = self.link.call(self._backend.read, shelf.entry(slot), stored, trailer)
            if found:
                return self._seal.proof(slot.entry, trailer.tobytes())
            self._lose(slot, [row], Reason.EVICTED)
        except ValueError as error:
            self._lose(slot, [row], Reason.DAMAGED, error)
        except OSError:  # the link has reported it
            self._metrics.lose([slot.entry.key(row)], Reason.TOO_SLOW)
        return None

    def verify(self, slot: Slot, data: Bytes, proof: bytes) -> Mask:
        sound = self._seal.open(slot.entry, data, proof, slot.size)
        if not sound.all():
            self._lose(slot, np.flatnonzero(~sound).tolist(), Reason.DAMAGED, "a checksum differs")
        return sound

    def keep(self, search: Search) -> None:
        """Marks what was found as used, and forgets what is gone after all. Raises OSError."""
        slots = {search.shelf.entry(hit.slot): hit.slot for hit in search.hits}
        items = [Listed(name, slot.size) for name, slot in slots.items()]
        items += map(Listed, search.signposts)
        lately = self._kept.get(item.name for item in items)
        items = [item for item, kept in zip(items, lately, strict=True) if not kept]
        kept = dict(zip(items, self.link.tend(self._backend.keep, items), strict=True))
        self._kept.add({item.name: True for item in items if kept[item]})
        gone = {slots[item.name].id for item in items if item.size and not kept[item]}
        self._lost.add(dict.fromkeys(gone, True))
        search.forget(gone)

    def write(self, shelf: Shelf, entry: Entry, data: Bytes) -> Slot:
        """Raises OSError."""
        stored, trailer = self._seal.prepare(entry, data, self._compression.shrink)()
        slot = Slot(secrets.randbits(64), 0, entry).resized(len(stored))
        name = shelf.entry(slot)
        with self._compression.writes.timing(len(stored)):
            self.link.call(self._backend.write, name, stored, np.frombuffer(trailer, np.uint8))
        return slot

    def publish(self, search: Search, written: Sequence[Slot]) -> None:
        """Puts up signposts to entries that the search did not find. Raises OSError."""
        before = search.found.copy()
        for slot in written:
            search.learn(slot)
        posts = dict(signposts.of(search.keys, search.hits, search.found & ~before))
        notes = dict(
            zip(search.shelf.signposts(search.keys[list(posts)]), posts.values(), strict=True)
        )
        try:
            self.link.tend(self._backend.put, list(notes.items()))
        except OSError:
            search.forget({slot.id for slot in written})
            raise
        # Only now: an upload does not wait for an earlier one whose blocks count as seen.
        self._seen.add(_by_key(written))
        self._kept.add(dict.fromkeys([*notes, *map(search.shelf.entry, written)], True))

    def over_budget(self, written: Sequence[Slot]) -> bool:
        """Counts uploads, and says when it is time to `sweep`."""
        size = sum(slot.size + TRAILER_BYTES for slot in written)
        return bool(self._budget and self._budget.spend(size))

    def sweep(self) -> None:
        with suppress(OSError):
            if self._budget:
                stored = (i for i in self._scan(names.ROOT) if names.selects(i.name, None, None))
                self._delete(self._budget.excess(stored))

    def clear(
        self, model: str | None, namespaces: Collection[bytes] | None, tenant: bytes | None
    ) -> int:
        """Returns the bytes freed. Raises OSError: whoever asks must learn if entries stay."""
        try:
            stored = self._scan(names.ROOT if model is None else names.folder_of(model))
            chosen = [item for item in stored if names.selects(item.name, namespaces, tenant)]
            self._delete([item.name for item in chosen])
        except OSError as error:
            raise OSError(f"entries remain on the remote: {error}") from None
        return sum(item.size for item in chosen)

    def close(self) -> None:
        self.link.close()

    def _probe(
        self, probes: dict[Search, Mask], known: set[int], since: float, patience: float
    ) -> None:
        asked = {}
        for search, blocks in probes.items():
            asked[search] = search.shelf.signposts(search.keys[blocks & ~search.asked])
            search.asked |= blocks
        if everything := list(itertools.chain(*asked.values())):
            notes = iter(self.link.ask(self._backend.get, everything, since, patience))
            for search, own in asked.items():
                for name, note in zip(own, notes, strict=False):
                    if note:
                        search.signposts.append(name)
                        self._learn(search, signposts.decode(note, known), known)

    def _learn(self, search: Search, slots: Sequence[Slot], known: set[int]) -> None:
        known.update(slot.id for slot in slots)
        lost = self._lost.get(slot.id for slot in slots)
        slots = [slot for slot, is_lost in zip(slots, lost, strict=True) if not is_lost]
        for slot in slots:
            search.learn(slot)
        self._seen.add(_by_key(slots))

    def _scan(self, folder: str) -> Iterator[Listed]:
        pages = self._backend.scan(folder)
        while (page := self.link.do(next, pages, None, patience=_PAGE_SECONDS)) is not None:
            yield from page

    def _delete(self, victims: list[str]) -> None:
        victims.sort(key=lambda name: not name.endswith(".post"))  # so that none leads nowhere
        for start in range(0, len(victims), _DELETED_AT_ONCE):
            batch = victims[start : start + _DELETED_AT_ONCE]
            self.link.do(self._backend.delete, batch, patience=_PAGE_SECONDS)
        if victims:
            self._kept.clear()
            self._seen.clear()

    def _lose(self, slot: Slot, rows: list[int], reason: Reason, cause: object = None) -> None:
        """The entry is no longer found from here, so the next save uploads its blocks again."""
        self._lost.add({slot.id: True})
        self._metrics.lose(map(slot.entry.key, rows), reason)
        if cause:
            what = "an entry on the remote is damaged, and will be recomputed"
            self._faults.report(what, f"{self.link.address}: {cause}")


def _by_key(slots: Sequence[Slot]) -> dict[bytes, Slot]:
    return {key: slot for slot in slots for key in _each(slot.entry.keys)}


def _each(keys: Keys | bytes) -> list[bytes]:
    raw = keys if isinstance(keys, bytes) else keys.tobytes()
    return [raw[start : start + KEY_BYTES] for start in range(0, len(raw), KEY_BYTES)]
