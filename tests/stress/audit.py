"""Looks for what was lost, once a round's faults are over and every process is idle."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import kvkeep
from kvkeep.inspection import Inspection
from kvkeep.tiers.format.files import TRAILER_BYTES
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.locks import dead_owners
from tests.stress.board import MAIN
from tests.stress.engine import Engine, Prompt
from tests.stress.worker import DISK, MEMORY

_BOOKKEEPING = 32 << 20  # at most, for the databases


def audit(site, ledger_was_damaged, watch):
    """What killed processes left must go by itself, as soon as the store is used again."""
    if ledger_was_damaged:  # SQLite does not notice all damage, and then it takes `check --fix`
        _repair(site, watch)
    with watch.timing(MAIN, "open"):
        store = kvkeep.Store(site.store, MEMORY, DISK)
    with store:
        engine = Engine(store, watch, MAIN)
        for attempt in range(20):
            engine.save(Prompt(time.time_ns(), 6))
            with watch.timing(MAIN, "flush"):
                store.flush()
            try:
                if not (problems := [*_in_memory(site), *_on_disk(site)]):
                    break
            except (FileNotFoundError, sqlite3.DatabaseError) as error:  # a process is not done yet
                problems = [repr(error)]
            time.sleep(0.05 * attempt)
    for problem in problems:
        watch.fail("leaks", problem)
    _repair(site, watch)


def left_behind(site):
    """After the last process has closed the store."""
    return [*site.shared_memory.iterdir(), *Folder(site.store).owners.glob("*")]


def _repair(site, watch):
    with watch.timing(MAIN, "command"), Inspection(site.store) as inspection:
        inspection.check(fix=True, advance=int)
        if (left := inspection.check(fix=False, advance=int)).problems:
            watch.fail("not healed", f"check --fix left {left}")


def _in_memory(site):
    [index] = site.shared_memory.glob("*/*/index.db")
    yield from _unclaimed(index)
    with closing(sqlite3.connect(index)) as db, db:
        db.execute("BEGIN")
        [(holes,)] = db.execute("SELECT space FROM tier")
        taken = db.execute("SELECT place, place + size FROM entries").fetchall()
    starts, stops = zip(*sorted([*map(tuple, json.loads(holes)), *taken]), strict=True)
    if (*starts, MEMORY) != (0, *stops):
        yield "the memory tier's entries and holes do not add up to its budget"


def _on_disk(site):
    folder = Folder(site.store)
    sizes = {
        path: path.stat().st_size
        for path in folder.path.glob("*/*")
        if path.suffix in (".kv", ".tmp")
    }
    if stray := [path.name for path in sizes if path.suffix != ".kv" or len(path.parent.name) > 2]:
        yield f"drafts or spares remain: {stray}"
    if (size := sum(p.stat().st_size for p in folder.records.glob("*.db*"))) > _BOOKKEEPING:
        yield f"the databases take {size} bytes"
    yield from _unclaimed(folder.records / "ledger.db")
    with closing(sqlite3.connect(folder.records / "ledger.db")) as db, db:
        db.execute("BEGIN")
        [(used,)] = db.execute("SELECT space FROM tier")
        rows = db.execute("SELECT id, size + ? FROM entries", [TRAILER_BYTES]).fetchall()
    if unlisted := sizes.keys() - {Path(folder.file(id_)) for id_, _ in rows}:
        yield f"{len(unlisted)} files are not in the ledger, such as {min(unlisted)}"
    if not (total := sum(size for _, size in rows)) == json.loads(used) <= DISK:
        yield f"entries take {total} bytes, the ledger counts {used}, and the budget is {DISK}"


def _unclaimed(index):
    with closing(sqlite3.connect(f"{index.as_uri()}?mode=ro", uri=True)) as db:
        if owners := db.execute("SELECT owner FROM entries WHERE owner IS NOT NULL").fetchall():
            yield f"{index.name} has {len(owners)} slots that stay reserved"
    try:
        with dead_owners(index.with_name("owners")) as names:
            raise LookupError(names)  # or they would be forgotten
    except LookupError:
        if names:
            yield f"{len(names)} dead owners remain beside {index.name}"
