"""Files are the truth: those that the ledger lacks get rows, or go if they are no entries."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from kvkeep.tiers.disk.ledger import Ledger
from kvkeep.tiers.disk.quota import file_size
from kvkeep.tiers.entry import Slot
from kvkeep.tiers.format import files
from kvkeep.tiers.records.folder import SHARDS, Folder
from kvkeep.tiers.use import new_stamp

_ADOPTED_AT_ONCE = 1024
_SWEPT_AT_ONCE = 1024  # files, in whole shards


def adopt_all(index: Ledger, folder: Folder) -> None:
    found, total = _unlisted(index, folder, folder.scan()), 0
    stamp = new_stamp()  # one for all, so that tails still go first
    while batch := list(itertools.islice(found, _ADOPTED_AT_ONCE)):
        index.adopt(batch, stamp)
        total += sum(file_size(slot.size) for slot in batch)
    index.raise_default_budget(total)  # any that was named went with the ledger
    index.note_complete()


def is_one_sweep(index: Ledger) -> bool:
    return sum(entries for _, entries, _ in index.usage()) < _SWEPT_AT_ONCE


def sweep_some(index: Ledger, folder: Folder) -> bool:
    """Looks through the next few shards that are due, and says whether more are."""
    if not (due := index.unswept[:SHARDS]):
        return False
    found: list[tuple[int, str]] = []
    for step in due:
        found += folder.scan([step % SHARDS])
        if len(found) >= _SWEPT_AT_ONCE:
            break
    index.adopt(list(_unlisted(index, folder, found)), new_stamp())
    index.note_swept(step + 1)
    return bool(index.unswept)


def _unlisted(index: Ledger, folder: Folder, scanned: Iterable[tuple[int, str]]) -> Iterator[Slot]:
    found = iter(scanned)
    while names := dict(itertools.islice(found, _ADOPTED_AT_ONCE)):
        for id_ in names.keys() - index.surviving(list(names)):
            path = names[id_]
            try:
                if path != folder.file(id_):
                    raise ValueError("the write was cut off")
                size = os.path.getsize(path) - files.TRAILER_BYTES
                yield Slot(id_, 0, files.read_entry(path)).resized(size)
            except (OSError, files.ForeignFileError):
                continue
            except ValueError:
                with suppress(FileNotFoundError):
                    os.unlink(path)
