"""Waiting for SQLite's locks, and taking turns at its log."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from adcp_http.store.backend import TIMEOUT

try:
    import fcntl
except ImportError:  # Windows
    CAN_TAKE_TURNS = False
else:
    CAN_TAKE_TURNS = True

T = TypeVar("T")

# SQLite's own waits grow to 100 ms, which starves a worker. Short ones, repeated, are fairer.
BUSY_SECONDS = 0.003


def patiently(call: Callable[..., T], *arguments: object) -> T:
    """Waits for a lock. A statement that could not get it has done nothing."""
    deadline = time.monotonic() + TIMEOUT * 0.75
    while True:
        try:
            return call(*arguments)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(BUSY_SECONDS / 10)


@contextmanager
def turn_at(log: Path) -> Iterator[bool]:
    """SQLite keeps no lock of its own on the log's file, so that may be opened and closed."""
    if not CAN_TAKE_TURNS:
        yield True
        return
    with log.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child would keep it.
