"""Copies SQLite's write-ahead log into its database, while commits go on.

SQLite would do this inside a commit. In a large store every random key is on a page of its own, so
that would hold up every writer while thousands of scattered pages reach the disk.
"""

import fcntl
import functools
import logging
import os
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

from adcp_http.store import sqlite_sql as sql
from adcp_http.store.sqlite_locks import BUSY_SECONDS, patiently

log = logging.getLogger(__name__)

ROUNDS = 3
"""Of copying beside the writers. Each has only what they added during the one before."""
BRAKE_SECONDS = 0.05
RETRY_SECONDS = 1.0


class Checkpoints:
    def __init__(self, file: Path) -> None:
        self._file = file.resolve()
        self._log = Path(f"{self._file}-wal")
        self._thread: threading.Thread | None = None
        self._not_before = 0.0

    def keep_up(self) -> None:
        """Follows each commit. It waits only if commits are outrunning the disk."""
        size = self._log.stat().st_size
        if size <= sql.LOG_BYTES:
            return
        if self._thread and self._thread.is_alive():
            if size > 2 * sql.LOG_BYTES:
                self._thread.join(BRAKE_SECONDS)
        elif time.monotonic() >= self._not_before:
            self._thread = threading.Thread(target=self._run, name="adcp-checkpoint", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            with self._log.open("rb") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                try:
                    if self._copy_all():
                        return
                finally:
                    fcntl.flock(turn, fcntl.LOCK_UN)  # A forked child would keep it.
        except (OSError, sqlite3.Error) as error:
            log.warning("Cannot copy the log into the store %s: %s", self._file, error)
        self._not_before = time.monotonic() + RETRY_SECONDS

    def _copy_all(self) -> bool:
        """If it succeeds, the next commit starts the log afresh. A long read can prevent that."""
        with self._connect() as guard, self._connect() as copier:
            patiently(copier.executescript, sql.SET_UP_COPIER)
            for _ in range(ROUNDS):
                if self._log.stat().st_size <= sql.LOG_BYTES:
                    return True
                _copy(guard, sql.HOLD_A_SNAPSHOT, copier)
                # SQLite syncs the file only once nothing is left, which is when writers wait.
                os.fsync(_descriptor(self._file, self._file.stat().st_ino))
            return _copy(guard, sql.HOLD_OFF_WRITERS, copier)

    def _connect(self) -> closing[sqlite3.Connection]:
        existing = f"{self._file.as_uri()}?mode=rw"
        return closing(sqlite3.connect(existing, BUSY_SECONDS, isolation_level=None, uri=True))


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


@functools.cache
def _descriptor(file: Path, _inode: int) -> int:
    """Never closed, since that would drop every lock that this process holds on the file."""
    return os.open(file, os.O_RDONLY)
