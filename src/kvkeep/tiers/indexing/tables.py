"""An index's tables, and the statements that move slots in and out of them."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence

from kvkeep.arrays import KEY_BYTES, Keys, as_keys, first_half
from kvkeep.tiers.entry import Entry, Hit, Slot
from kvkeep.tiers.format.files import TRAILER_BYTES
from kvkeep.tiers.records.database import Session, json_fields

# `blocks.id` is the first half of a key. `locate` compares the whole key with the entry's label,
# which starts with the namespace and the tenant. `earlier` is the lease that an entry had before
# the request that last used it, and `ahead` how far the tier's clock is ahead of the policy's.
_SCHEMA = """
    CREATE TABLE tier (
        budget INTEGER, named INTEGER, space TEXT, complete INTEGER, tick INTEGER, ahead INTEGER,
        wear TEXT, swept INTEGER, sweep_until INTEGER
    );
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY, place INTEGER, size INTEGER, depth INTEGER, parent INTEGER,
        until INTEGER, stamp INTEGER, earlier INTEGER, pinned INTEGER, unread INTEGER,
        owner TEXT, label BLOB
    );
    CREATE INDEX coldest ON entries (pinned, until, stamp, depth DESC) WHERE owner IS NULL;
    CREATE INDEX reserved ON entries (owner) WHERE owner IS NOT NULL;
    CREATE INDEX children ON entries (parent);
    CREATE TABLE blocks (id INTEGER PRIMARY KEY, entry INTEGER);
    CREATE TABLE pinned (block INTEGER PRIMARY KEY);
    CREATE TABLE holds (entry INTEGER PRIMARY KEY, until INTEGER);
    CREATE TABLE usage (namespace BLOB PRIMARY KEY, entries INTEGER, bytes INTEGER) WITHOUT ROWID;
    CREATE TRIGGER added AFTER INSERT ON entries BEGIN
        INSERT INTO usage VALUES (substr(new.label, 1, 16), 1, new.size)
        ON CONFLICT (namespace) DO UPDATE SET entries = entries + 1, bytes = bytes + new.size;
    END;
    CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
        UPDATE usage SET entries = entries - 1, bytes = bytes - old.size
        WHERE namespace = substr(old.label, 1, 16);
        DELETE FROM usage WHERE namespace = substr(old.label, 1, 16) AND entries = 0;
    END;
"""
_SLOT = "id, place, hex(label), size"
EACH = "(SELECT value FROM json_each(?))"
_PIN = (
    "UPDATE entries SET pinned = 1 WHERE id IN "
    "(SELECT entry FROM pinned CROSS JOIN blocks ON blocks.id = block"
)
_CONTRADICTIONS = {
    "a block has no entry": "SELECT 1 FROM blocks WHERE entry NOT IN (SELECT id FROM entries)",
    "the totals are not those of the entries": (
        "SELECT substr(label, 1, 16), count(*), sum(size) FROM entries GROUP BY 1 "
        "EXCEPT SELECT * FROM usage"
    ),
    "the space in use is not that of the entries": (
        "SELECT 1 FROM tier WHERE ifnull(json_extract(space, '$'), 0) != "
        f"(SELECT total(size + {TRAILER_BYTES}) FROM entries)"
    ),
}
MOST_VICTIMS = 4096  # a transaction, so that the lock is never held for long


def schema(budget: int) -> str:
    return f"{_SCHEMA} INSERT INTO tier VALUES ({budget:d}, 0, 'null', 0, 0, 0, '[]', 0, 0)"


def select(db: Session, source: str, *values: object) -> list[Slot]:
    rows = db.run(f"SELECT json_group_array(json_array({_SLOT})) FROM {source}", *values)
    return [_slot(*row) for row in rows]


def surviving(db: Session, ids: list[int]) -> set[int]:
    return set(db.run(f"SELECT json_group_array(id) FROM entries WHERE id IN {EACH}", ids))


def coldest(
    db: Session, stamp: int, page: int, *, pinned: bool = False
) -> Iterator[tuple[int, int, Slot]]:
    """Published entries outside the use of `stamp`, coldest first: lease, stamp and slot."""
    sql = (
        f"SELECT json_group_array(json_array(until, stamp, {_SLOT})) FROM "
        "(SELECT * FROM entries WHERE owner IS NULL AND pinned = ? AND stamp != ? "
        "ORDER BY until, stamp, depth DESC LIMIT ? OFFSET ?)"
    )
    offset = 0
    while rows := db.run(sql, pinned, stamp, min(page, MOST_VICTIMS - offset), offset):
        yield from ((until, used, _slot(*row)) for until, used, *row in rows)
        offset += len(rows)
        page *= 2


def insert(
    db: Session, slots: Sequence[Slot], stamp: int, until: Callable[[int], int], owner: str | None
) -> None:
    """`until` gives the end of the lease at a depth."""
    labels, rows = bytearray(), []
    for slot in slots:
        entry, label = slot.entry, slot.entry.label()
        parent = first_half(entry.parent)
        fields = (slot.id, slot.place, slot.size, entry.depth, parent, until(entry.depth))
        rows.append((*fields, len(labels) + 1, len(label)))
        labels += label
    db.run(
        f"INSERT INTO entries SELECT {json_fields(6)}, ?1, 0, 0, ?2 IS NOT NULL, ?2, "
        "substr(?3, json_extract(value, '$[6]'), json_extract(value, '$[7]')) FROM json_each(?4)",
        stamp,
        owner,
        labels,
        rows,
    )


def shrink(db: Session, slot: Slot) -> None:
    db.run("UPDATE entries SET size = ? WHERE id = ?", slot.size, slot.id)
    namespace = slot.entry.namespace
    db.run("UPDATE usage SET bytes = bytes - ? WHERE namespace = ?", slot.saved, namespace)


def publish(db: Session, slots: Sequence[Slot]) -> None:
    ids = [slot.id for slot in slots]
    db.run(f"UPDATE entries SET owner = NULL WHERE id IN {EACH}", ids)
    # The join leaves out reservations that were lost with an earlier index.
    db.run(
        "INSERT OR REPLACE INTO blocks SELECT block.value, entries.id FROM json_each(?) AS slot "
        "CROSS JOIN entries ON entries.id = slot.key + 0 CROSS JOIN json_each(slot.value) AS block",
        json.dumps({slot.id: _block_ids(slot.entry.keys) for slot in slots}),
    )
    if db.run("SELECT json(EXISTS (SELECT 1 FROM pinned))"):
        db.run(f"{_PIN} WHERE block IN {EACH})", _blocks_of(slots))


def delete(db: Session, slots: Sequence[Slot]) -> None:
    if slots:
        ids = [slot.id for slot in slots]
        blocks = _blocks_of(slots)
        db.run(f"DELETE FROM blocks WHERE id IN {EACH} AND +entry IN {EACH}", blocks, ids)
        db.run(f"DELETE FROM entries WHERE id IN {EACH}", ids)


def pinned_among(db: Session, entries: Sequence[Entry]) -> set[int]:
    """The positions of the entries that start within a pinned prefix."""
    sql = "SELECT json_group_array(key) FROM json_each(?) CROSS JOIN pinned ON block = value"
    return set(db.run(sql, [first_half(entry.keys) for entry in entries]))


def repin(db: Session, blocks: list[int]) -> None:
    db.run("DELETE FROM pinned")
    db.run("INSERT INTO pinned SELECT value FROM json_each(?)", blocks)
    db.run("UPDATE entries SET pinned = 0 WHERE pinned = 1 AND owner IS NULL")
    db.run(f"{_PIN})")


def contradiction(db: Session) -> str | None:
    """SQLite has no checksums, so a changed byte shows only where rows disagree."""
    made = db.run("SELECT json_group_array(sql) FROM sqlite_master WHERE name != 'oldest'")
    if any(sql and sql not in _SCHEMA for sql in made):
        return "a table is not as it was made"
    for what, rows in _CONTRADICTIONS.items():
        if db.run(f"SELECT json(EXISTS ({rows}))"):
            return what
    return None


def _slot(id_: int, place: int, label: str, size: int) -> Slot:
    return Slot(id_, place, Entry.from_label(bytes.fromhex(label))).resized(size)


def _blocks_of(slots: Sequence[Slot]) -> list[int]:
    return _block_ids(b"".join(slot.entry.keys for slot in slots))


def _block_ids(keys: bytes) -> list[int]:
    ids: list[int] = as_keys(keys)[:, 0].tolist()
    return ids


def runs_of(db: Session, keys: Keys) -> list[tuple[int, range]]:
    """Each stretch of `keys` that is listed under one entry, with that entry's id."""
    listed = db.run(
        "SELECT json_group_array(ifnull(entry, -1)) "
        "FROM json_each(?) LEFT JOIN blocks ON blocks.id = value",
        keys[:, 0].tolist(),
    )
    runs, start = [], 0
    for id_, run in itertools.groupby(listed):
        stop = start + len(list(run))
        if id_ != -1:
            runs.append((id_, range(start, stop)))
        start = stop
    return runs


def hits_in(keys: bytes, found: Iterable[tuple[Slot, range]]) -> Iterator[Hit]:
    """Joins the blocks that are neighbours both among `keys` and in their entry."""
    for slot, run in found:
        at = run.start
        while at < run.stop:
            for length in (run.stop - at, 1):
                offset = slot.entry.keys.find(keys[at * KEY_BYTES : (at + length) * KEY_BYTES])
                if offset % KEY_BYTES == 0:
                    yield Hit(slot, offset // KEY_BYTES, at, length)
                    break
            at += length
