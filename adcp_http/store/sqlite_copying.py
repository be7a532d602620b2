"""Copies SQLite's write-ahead log into its database, while commits go on."""

import os
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

from adcp_http.store import sqlite_sql as sql
from adcp_http.store.sqlite_locks import BUSY_SECONDS, CAN_TAKE_TURNS, patiently

ROUNDS = 3
"""Of copying beside the writers. Each has only what they added during the one before."""
_COPIED_COUNT_AT = 96
"""The place of `nBackfill` in the `-shm` file: see SQLite's "WAL-mode File Format"."""

_kept_open: dict[Path, int] = {}
_opening = threading.Lock()


def copy_log(file: Path) -> bool:
    """If it succeeds, the next commit starts the log afresh. A long read can prevent that."""
    with _connect(file) as guard, _connect(file) as copier:
        patiently(copier.executescript, sql.SET_UP_COPIER)
        if not CAN_TAKE_TURNS:  # Then the write lock keeps the other workers out.
            return _copy(guard, sql.HOLD_OFF_WRITERS, copier)
        database = _descriptor(file)
        try:
            for _ in range(ROUNDS):
                _copy(guard, sql.HOLD_A_SNAPSHOT, copier)
                # SQLite syncs the file only once nothing is left, which is when writers wait.
                os.fsync(database)
            return _copy(guard, sql.HOLD_OFF_WRITERS, copier)
        except (OSError, sqlite3.Error):
            # A failed sync may have lost any page that SQLite counts as copied, and a second sync
            # would not say so. With the count at zero, all are read from the log and copied again.
            os.pwrite(_descriptor(Path(f"{file}-shm")), bytes(4), _COPIED_COUNT_AT)
            raise


def _connect(file: Path) -> closing[sqlite3.Connection]:
    existing = f"{file.as_uri()}?mode=rw"
    return closing(sqlite3.connect(existing, timeout=BUSY_SECONDS, isolation_level=None, uri=True))


def _copy(guard: sqlite3.Connection, hold: str, copier: sqlite3.Connection) -> bool:
    """Whether the whole log is now in the database.

    Before 3.51.3, SQLite loses commits if a writer restarts the log just as a checkpoint begins
    (its "WAL-reset bug"). While `guard` is in a transaction, the two cannot both go ahead.
    """
    patiently(guard.executescript, hold)
    try:
        busy, logged, copied = copier.execute(sql.CHECKPOINT).fetchone()
    finally:
        guard.rollback()
    return not busy and logged == copied


def _descriptor(file: Path) -> int:
    """Open until the file is deleted, as closing it would drop this process's locks on the file."""
    with _opening:
        for path, kept in list(_kept_open.items()):
            if os.fstat(kept).st_nlink == 0:
                os.close(_kept_open.pop(path))
        if file not in _kept_open or not os.path.samestat(os.fstat(_kept_open[file]), file.stat()):
            _kept_open[file] = os.open(file, os.O_RDWR)
        return _kept_open[file]
