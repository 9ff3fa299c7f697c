"""An SQLite file that threads, processes and forks share safely, and whose errors are faults."""

import errno
import functools
import itertools
import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from kvkeep.forks import no_fork
from kvkeep.tiers.records import log_files
from kvkeep.tiers.records.locks import DEADLINE

_READ_DEADLINE = 0.1  # readers serve requests; with a write-ahead log they hardly ever wait
_RETRY_DEADLINE = 0.02
_LOG_BYTES = 512 << 10
_LOG_LOOKED_AT_EVERY = 8  # transactions
_OLDEST_SQLITE = (3, 26)
# A process that is stopped while it sets up the log makes every other statement retry for 10 s,
# whatever its timeout, and end in SQLITE_PROTOCOL. Only a new file gets away from that.
_DAMAGE = {
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_PROTOCOL,
}


class DamagedDatabaseError(OSError):
    pass


class Session:
    """Every statement is one step, because each step has to win the GIL back.

    So lists go in as JSON, for `json_each`, and rows come out as one JSON value.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, sql: str, *values: object) -> Any:
        """The JSON value that the statement selects, if any."""
        bound = [json.dumps(v) if isinstance(v, list) else v for v in values]
        # Python 3.12, up to 3.12.3, warns of numbered parameters unless they are given by name.
        named = "?1" in sql and {str(number): v for number, v in enumerate(bound, start=1)}
        row = self._connection.execute(sql, named or bound).fetchone()
        return row and json.loads(row[0])

    def append(self, table: str, most: int, rows: list[Any]) -> None:
        """Adds or replaces rows, and drops those that `most` others have followed."""
        if rows:
            fields = json_fields(len(rows[0]))
            self.run(f"REPLACE INTO {table} SELECT {fields} FROM json_each(?)", rows)
            self.run(
                f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - ?", most
            )

    def blob(self, sql: str) -> bytes | None:
        value: bytes | None = self._connection.execute(sql).fetchone()[0]
        return value


class Database:
    def __init__(self, path: Path, *, one_log: bool = True) -> None:
        """With `one_log`, it does not connect while others use a log that has been deleted."""
        self._reader = _Connection(path, _READ_DEADLINE, one_log)
        self._writer = _Connection(path, DEADLINE, one_log)
        self._locked_out = False
        self._log, self._transactions = f"{path}-wal", itertools.count()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        with self._in_use(), self._reader.use() as connection:
            yield Session(connection)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        with self._in_use(), self._writer.use() as connection, connection:
            if next(self._transactions) % _LOG_LOOKED_AT_EVERY == 0 and self._has_long_log():
                self._checkpoint(connection)
            self._begin(connection)
            yield Session(connection)

    def disconnect(self) -> None:
        """The next use connects again."""
        for connection in (self._reader, self._writer):
            with connection.lock:
                connection.close()

    @property
    def has_lost_its_log(self) -> bool:
        """If so, processes that connect later have another log or other locks than this one."""
        return any(own.has_lost_its_log for own in (self._reader, self._writer))

    def _begin(self, connection: sqlite3.Connection) -> None:
        """A stopped process may hold the lock for good, so only the first wait for it is long."""
        if self._locked_out:
            connection.execute(f"PRAGMA busy_timeout={_RETRY_DEADLINE * 1000:.0f}")
        was_locked_out, self._locked_out = self._locked_out, True
        connection.execute("BEGIN IMMEDIATE")
        self._locked_out = False
        if was_locked_out:
            connection.execute(f"PRAGMA busy_timeout={DEADLINE * 1000:.0f}")

    def _has_long_log(self) -> bool:
        with suppress(FileNotFoundError):
            return os.stat(self._log).st_size > _LOG_BYTES
        return False

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        """Under the write lock: before SQLite 3.51.3, a commit beside one could lose pages."""
        self._begin(connection)
        with closing(self._writer.connect()) as other:
            other.executescript("PRAGMA wal_checkpoint(PASSIVE)")
        connection.rollback()

    def _in_use(self) -> AbstractContextManager[None]:
        return nullcontext()


def json_fields(count: int) -> str:
    """The columns of a row that `json_each` yields as a list."""
    return ", ".join(f"json_extract(value, '$[{index}]')" for index in range(count))


def create_database(path: Path, script: str, *, shared_memory: bool = True) -> None:
    """Replaces whatever is at `path`, all at once. The caller keeps other creators out."""
    _check_library()
    draft = path.with_suffix(".new")
    for stale in (draft, *(Path(f"{path}-{end}") for end in ("wal", "shm", "journal"))):
        stale.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with no_fork(), _as_faults(), closing(sqlite3.connect(draft)) as connection:
        journal = "WAL" if shared_memory else "DELETE"
        connection.executescript(
            f"PRAGMA synchronous=OFF; PRAGMA journal_mode=OFF; {script}; "
            f"PRAGMA journal_mode={journal}"
        )
    draft.rename(path)


class _Connection:
    def __init__(self, path: Path, timeout: float, one_log: bool) -> None:
        self.lock = threading.Lock()
        self._path, self._timeout, self._one_log = path, timeout, one_log
        self._open: sqlite3.Connection | None = None
        self._log_files: dict[str, int] = {}
        with _registry_lock:
            _connections.add(self)

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        if not self.lock.acquire(timeout=DEADLINE):
            raise TimeoutError("the index is busy")
        try:
            with _as_faults():
                if not self._open:
                    self._open = self.connect()
                    self._log_files = log_files.inodes(self._path)
                yield self._open
        finally:
            self.lock.release()

    @property
    def has_lost_its_log(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False
        try:
            return bool(self._open) and self._log_files != log_files.inodes(self._path)
        finally:
            self.lock.release()

    def close(self) -> None:
        if self._open:
            self._open.close()
            self._open = None

    def connect(self) -> sqlite3.Connection:
        _check_library()
        if self._one_log:
            log_files.refuse_a_second_log(self._path, self._timeout)
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            timeout=self._timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        # Nothing is synced: an index is rebuilt when lost, and never vouches for a file's bytes.
        connection.executescript(
            "PRAGMA synchronous=OFF; PRAGMA temp_store=MEMORY; PRAGMA cache_size=-8192;"
            f"PRAGMA wal_autocheckpoint=0; PRAGMA journal_size_limit={_LOG_BYTES}"
        )
        return connection


@functools.cache
def _check_library() -> None:
    """Or else the statements that it lacks would pass for damage."""
    with closing(sqlite3.connect(":memory:")) as probe, suppress(sqlite3.OperationalError):
        if sqlite3.sqlite_version_info >= _OLDEST_SQLITE and probe.execute("SELECT json(1)"):
            return
    found, needed = sqlite3.sqlite_version, ".".join(map(str, _OLDEST_SQLITE))
    raise OSError(f"this Python's SQLite is {found}: use one with {needed} or later, and JSON")


@contextmanager
def _as_faults() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
        damaged = code & 0xFF in _DAMAGE or code == sqlite3.SQLITE_IOERR_SHORT_READ
        fault = DamagedDatabaseError if damaged else OSError
        raise fault(errno.EIO, f"index: {error}") from error
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:  # a damaged row
        raise DamagedDatabaseError(errno.EIO, f"index: {error}") from error


# A connection that crossed a fork would believe that it holds its parent's locks.
_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
_registry_lock = threading.Lock()
_paused: list[_Connection] = []


def _pause() -> None:
    _registry_lock.acquire()
    for connection in list(_connections):
        connection.lock.acquire()
        _paused.append(connection)
        connection.close()


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()
    _registry_lock.release()


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
