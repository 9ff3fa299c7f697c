"""The two files of a database's write-ahead log, which SQLite trusts nobody to delete.

Connections keep using deleted ones, while a later connection makes new ones. Each side then has
locks and rows of its own, and may give away what the other holds.
"""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

_ENDS = ("wal", "shm")


def inodes(database: Path) -> dict[str, int]:
    found = {}
    for end in _ENDS:
        with suppress(FileNotFoundError):
            found[end] = os.stat(f"{database}-{end}").st_ino
    return found


def refuse_a_second_log(database: Path, timeout: float) -> None:
    """Raises OSError if a connection made now would not share the log of those that are open."""
    deadline = time.monotonic() + timeout
    # It is so for a moment while the first connection makes the files, or the last removes them.
    while len(inodes(database)) < len(_ENDS) and _is_open(database):
        if time.monotonic() >= deadline:
            raise OSError(f"the log of {database} was deleted")
        time.sleep(0.001)


def _is_open(database: Path) -> bool:
    """Each connection has a shared lock on the database itself, whichever log it uses."""
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", timeout=0, uri=True)) as probe:
        try:
            probe.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA synchronous=OFF")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return True
    return False
