"""Decides when SQLite's write-ahead log is copied into its database, and by which worker.

SQLite would do this inside a commit. In a large store every random key is on a page of its own, so
that would hold up every writer while thousands of scattered pages reach the disk.
"""

import logging
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path

from adcp_http.store.sqlite_copying import copy_log
from adcp_http.store.sqlite_locks import turn_at
from adcp_http.store.sqlite_sql import LOG_BYTES

log = logging.getLogger(__name__)

BRAKE_SECONDS = 0.05
STALLED_SECONDS = 5.0
"""A copy that has written nothing for this long is not merely slow."""
TURN_SECONDS = 0.1
RETRY_SECONDS = 1.0


class Checkpoints:
    def __init__(self, file: Path) -> None:
        self._file = file.resolve()
        self._log = Path(f"{self._file}-wal")
        self._thread: threading.Thread | None = None
        self._not_before = 0.0
        self._warned = False

    def keep_up(self, size: int) -> None:
        """Follows each commit, with the log's size. It waits only if commits outrun the disk."""
        if size <= LOG_BYTES:
            self._warned = False
            return
        if time.monotonic() >= self._not_before and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="adcp-checkpoint", daemon=True)
            self._thread.start()
        if size > 2 * LOG_BYTES:
            if time.time() - self._file.stat().st_mtime < STALLED_SECONDS:
                time.sleep(BRAKE_SECONDS)
            else:
                self._warn("a long read or a frozen worker is in the way")

    def make_room(self) -> None:
        """Follows a commit that the disk refused. A log that restarts needs no new space."""
        self.finish()
        with suppress(OSError, sqlite3.Error), turn_at(self._log) as ours:
            if ours:
                copy_log(self._file)

    def finish(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        pause = RETRY_SECONDS
        try:
            with turn_at(self._log) as ours:
                if not ours or self._log.stat().st_size <= LOG_BYTES or copy_log(self._file):
                    pause = TURN_SECONDS
        except (OSError, sqlite3.Error) as error:
            self._warn(str(error))
        self._not_before = time.monotonic() + pause

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("Cannot copy the log into the store %s: %s", self._file, cause)
