"""The policy's history, in one bounded file that all processes share and that outlives them."""

import errno
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from kvkeep.policy.forecast import Event, Forecast
from kvkeep.policy.history import MOST_MARKS, History
from kvkeep.policy.visit import Mark
from kvkeep.tiers.records.database import DamagedDatabaseError, Session
from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.healing import HealingDatabase

_SCHEMA = """
    CREATE TABLE clock (tick INTEGER, edition INTEGER);
    CREATE TABLE forecast (state BLOB);
    CREATE TABLE events (events TEXT);
    CREATE TABLE marks (block INTEGER UNIQUE, tick, kind, uses, weight, near_end);
    INSERT INTO forecast VALUES (NULL);
"""
_MOST_PENDING = 1 << 16  # steps whose events wait for the next lesson


def _schema() -> str:
    # A million ticks a second, so that leases which an earlier history granted are all over.
    return f"{_SCHEMA} INSERT INTO clock VALUES ({int(time.time()) << 20:d}, 0)"


class HistoryFile:
    def __init__(self, folder: Folder) -> None:
        self._database = HealingDatabase(folder, "history.db", _schema)
        self._edition, self._forecast = 0, Forecast()

    @contextmanager
    def opened(self) -> Iterator[History]:
        """One transaction. Raises OSError if the file is locked for too long, full or damaged."""
        with self._database.writing() as db:
            tick, edition = db.run("SELECT json_array(tick, edition) FROM clock")
            if edition != self._edition:
                self._forecast = Forecast(db.blob("SELECT state FROM forecast"))
                self._edition = edition
            history = _Transaction(db, tick, self._forecast)
            try:
                yield history
            except (IndexError, ArithmeticError) as error:  # a damaged row that SQLite accepts
                raise DamagedDatabaseError(errno.EIO, f"history: {error}") from error
            if history.forecast is not self._forecast:
                self._edition, self._forecast = secrets.randbits(62), history.forecast
                db.run("UPDATE forecast SET state = ?", self._forecast.state)
            db.run("UPDATE clock SET tick = ?, edition = ?", history.tick, self._edition)

    def close(self) -> None:
        self._database.disconnect()


class _Transaction:
    def __init__(self, db: Session, tick: int, forecast: Forecast) -> None:
        self._db, self.tick, self.forecast = db, tick, forecast

    def take_marks(self, keys: Sequence[int]) -> list[tuple[int, Mark]]:
        rows = self._db.run(
            "SELECT json_group_array(json_array(key, tick, kind, uses, weight, near_end)) "
            "FROM json_each(?) CROSS JOIN marks ON block = value",
            list(keys),
        )
        if rows:
            met = [keys[index] for index, *_ in rows]
            self._db.run("DELETE FROM marks WHERE block IN (SELECT value FROM json_each(?))", met)
        return [(index, Mark(*mark)) for index, *mark in rows]

    def put_marks(self, marks: Mapping[int, Mark]) -> None:
        self._db.append("marks", MOST_MARKS, [(key, *mark) for key, mark in marks.items()])

    def take_events(self) -> list[Event]:
        steps = self._db.run("SELECT json_group_array(json(events)) FROM events")
        self._db.run("DELETE FROM events")
        return [Event(*event) for events in steps for event in events]

    def put_events(self, events: Sequence[Event]) -> None:
        self._db.run(
            "INSERT INTO events SELECT ? WHERE (SELECT ifnull(max(rowid), 0) FROM events) < ?",
            list(events),
            _MOST_PENDING,
        )
