import os
import subprocess
import sys

import pytest

from benchmarks.servers import wait_for
from kvkeep.inspection import snapshot_of
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.healing import HealingDatabase
from tests.engine import BLOCK_BYTES, Engine, prompt

PROMPT = prompt(1, 8)


def scribble(path):
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * (path.stat().st_size - 4096))


@pytest.mark.parametrize("names", ["ledger.db", "[hj]*.db"])
@pytest.mark.parametrize(
    "ruin",
    [
        os.unlink,
        scribble,
        lambda path: path.write_bytes(b"junk" * 9000),
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 5000),
    ],
)
def test_a_ruined_database_costs_no_entry(open_store, folder, ruin, names):
    with open_store(memory=0, disk="4MiB") as store:
        assert Engine(store).save(prompt(1, 32)) == 32
    for path in list(folder.rglob(names)):
        ruin(path)
    reopened = open_store(memory=0, disk=None)
    reopened.flush()
    assert Engine(reopened).load(prompt(1, 32)) == 32
    assert snapshot_of(folder).used(tier="disk") == 32 * BLOCK_BYTES


@pytest.mark.parametrize("end", ["wal", "shm"])
def test_a_ledger_whose_log_is_deleted_under_a_process_is_rebuilt(open_store, folder, end):
    store, log = open_store(memory=0), Folder(folder).records / f"ledger.db-{end}"
    engine = Engine(store)
    engine.save(PROMPT)
    log.unlink()
    wait_for(lambda: engine.lookup(PROMPT) == 8 and log.exists())
    assert engine.save(prompt(2, 8)) == Engine(open_store(memory=0)).load(prompt(2, 8)) == 8


def test_a_log_that_is_cut_short_is_damage_that_heals(open_store, folder):
    Engine(open_store(memory=0)).save(PROMPT)
    os.truncate(Folder(folder).records / "ledger.db-wal", 0)
    engine = Engine(open_store(memory=0))
    wait_for(lambda: engine.lookup(PROMPT) == 8)


def test_a_process_stopped_while_it_sets_up_the_log_costs_one_wait(folder):
    database = HealingDatabase(Folder(folder), "test.db", lambda: "CREATE TABLE rows (row)")
    database.follow()
    # SQLite's first connection holds byte 128 meanwhile.
    script = (
        "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX, 1, 128);"
        "print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, f"{database.path}-shm"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stopped:
        stopped.stdout.readline()
        with pytest.raises(OSError, match="locking protocol"), database.reading():
            pass
        with database.reading() as db:
            assert db.run("SELECT json(count(*)) FROM rows") == 0
    database.disconnect()
