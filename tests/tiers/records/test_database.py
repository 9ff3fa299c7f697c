import os
import sqlite3
from contextlib import closing

import pytest

from kvkeep.tiers.records import database


def test_no_commit_can_race_a_checkpoint_and_the_log_stays_short(tmp_path, monkeypatch):
    path, checkpoints = tmp_path / "index.db", []
    database.create_database(path, "CREATE TABLE rows (data)")

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as rival:
                with pytest.raises(sqlite3.OperationalError, match="locked"):
                    rival.execute("BEGIN IMMEDIATE")
                checkpoints.append(statement)

    def traced(self, real=database._Connection.connect):
        connection = real(self)
        assert connection.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
        connection.set_trace_callback(try_to_write)
        return connection

    monkeypatch.setattr(database._Connection, "connect", traced)
    index = database.Database(path)
    for _ in range(200):
        with index.writing() as db:
            db.run("INSERT INTO rows VALUES (zeroblob(20000))")
        assert os.path.getsize(f"{path}-wal") < 1 << 20
    index.disconnect()
    assert checkpoints
