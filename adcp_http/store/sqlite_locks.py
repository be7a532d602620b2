"""Waiting for SQLite's locks."""

import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from adcp_http.store.backend import TIMEOUT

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
