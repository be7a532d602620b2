"""SQLite, in a file that one machine's workers share, or in memory."""

import asyncio
import os
import sqlite3
import threading
import time
import weakref
from abc import abstractmethod
from binascii import unhexlify
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, cast

from msgspec import json

from adcp_http.store import sqlite_sql as sql
from adcp_http.store.backend import (
    Backend,
    Connection,
    Outcome,
    Plan,
    StoreRefused,
    require_format,
    split_values,
    store_lost,
)
from adcp_http.store.base import StoreUnavailable
from adcp_http.store.sqlite_checkpoints import Checkpoints
from adcp_http.store.sqlite_locks import BUSY_SECONDS, patiently
from adcp_http.store.thread import Thread

OLDEST = (3, 24)
"""The first with `ON CONFLICT DO UPDATE`."""
POLL_SECONDS = 0.02
NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR

# Closing any descriptor of a file drops the process's locks on it, so no thread may open the
# database while another still has the descriptor that created it.
_creating = threading.Lock()


class _Files:
    """The files that a store's connections have open.

    SQLite would go on using one that is deleted, and acknowledge writes that nobody can read.
    """

    def __init__(self, database: Path) -> None:
        self.database = database
        self.log, self.index = (Path(f"{database.resolve()}-{end}") for end in ("wal", "shm"))
        self._inodes: dict[Path, int] = {}
        self._connections = 0
        self._log_lost = False
        self._lock = threading.RLock()  # The collector may close a connection at any time.

    def opened(self) -> None:
        with self._lock:
            for file in self.database, self.log, self.index:
                self._inodes.setdefault(file, file.stat().st_ino)
            self._connections += 1

    def closing(self) -> None:
        """The last connection to close may delete the log and its index."""
        with self._lock:
            self._connections -= 1
            if not self._connections:
                del self._inodes[self.log], self._inodes[self.index]

    def require_all(self) -> None:
        """A connection that made a second log or index beside the others' would corrupt them."""
        with self._lock:
            for file in list(self._inodes):
                self.require(file)
        if self._log_lost:
            raise self._log_error()

    def require(self, file: Path) -> int:
        """Returns its size."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if (found := file.stat()).st_ino == self._inodes.get(file, found.st_ino):
                return found.st_size
        if file == self.database:
            raise store_lost("its file has been deleted, moved or replaced")
        self.require(self.database)
        self._log_lost = True
        raise self._log_error()

    def _log_error(self) -> StoreRefused:
        return StoreRefused(
            "its -wal or -shm file has been deleted or replaced, so a retry could book twice. Stop"
            " every worker with SIGTERM, which lets the last one save what the file held, and only"
            " then start them again"
        )


class _Database:
    """A `sqlite3` connection. Every method blocks."""

    def __init__(self, files: _Files | None) -> None:
        path = files and files.database
        self._files = files
        self._lock = threading.Lock()
        self._durable: bool | None = None
        self._db = sqlite3.connect(
            path or ":memory:", timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._checkpoints = path and Checkpoints(path)
        weakref.finalize(self, self._db.close).atexit = False

    def prepare(self) -> None:
        if sqlite3.sqlite_version_info < OLDEST:
            raise StoreRefused(
                f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.24 or"
                " later: use a newer Python image, or PostgreSQL"
            )
        application, version, tables = self.row(sql.IDENTIFY)
        if tables and application != sql.APPLICATION_ID:
            raise StoreRefused("it is another program's database: name a file of its own")
        require_format(version)
        if self.row("PRAGMA journal_mode = WAL")[0] not in ("wal", "memory"):
            raise StoreRefused("its file system does not support WAL: use a local disk")
        if not tables:
            patiently(self._db.executescript, sql.LAY_OUT)
        patiently(self._db.executescript, sql.SET_UP)
        if self._files:
            self.row(sql.IDENTIFY)  # After a change to WAL, a read makes the log and its index.
            self._files.opened()
            self._closing = weakref.finalize(self, self._files.closing)

    def row(self, query: str, *parameters: object) -> Any:
        with self._lock:
            self._require_in_place()
            return patiently(self._db.execute, query, parameters).fetchone()

    def apply(self, steps: str, required: str, plan: Plan) -> str | None:
        with self._lock:
            self._require_in_place()
            if plan.durable != self._durable:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if plan.durable else 'NORMAL'}")
                self._durable = plan.durable
            parameters = {
                "steps": steps,
                "values": plan.values,
                "sweep": plan.sweep,
                "required": required,
            }
            try:
                patiently(self._db.execute, sql.APPLY, parameters)
            except sqlite3.IntegrityError as error:
                if str(error) == sql.UNMET:
                    return None
                raise
            except sqlite3.OperationalError as error:
                if self._checkpoints and error.sqlite_errorcode & 0xFF in NO_ROOM:
                    self._checkpoints.make_room()
                raise
            if self._files and self._checkpoints:
                self._checkpoints.keep_up(self._files.require(self._files.log))
            return cast(str, self._db.execute(sql.OUTCOME).fetchone()[0])

    def vet(self) -> None:
        if self._files:
            self._files.require_all()

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.finish()
            self._closing()
        self._db.close()

    def _require_in_place(self) -> None:
        if self._files:
            self._files.require(self._files.database)


class _Sqlite(Backend):
    shared_between_hosts = False

    def connection(self) -> Connection:
        return _SqliteConnection(self)

    @abstractmethod
    def acquire(self) -> _Database: ...


class SqliteFile(_Sqlite):
    file: Path

    def __init__(self, file: Path) -> None:
        self.name = f"sqlite:///{file}"
        self.file = file
        self.forget()

    def forget(self) -> None:
        self._files = _Files(self.file)

    def acquire(self) -> _Database:
        files = self._files
        files.require_all()
        with _creating:
            for folder in reversed(self.file.parents):
                if not folder.exists():
                    folder.mkdir(0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(self.file.resolve(), os.O_CREAT | os.O_EXCL, 0o600))
        database = _Database(files)
        database.prepare()
        return database


class SqliteMemory(_Sqlite):
    """All connections share one database, which lasts as long as the store object."""

    name = "memory://"
    persistent = False

    def __init__(self) -> None:
        self._database: _Database | None = None

    def acquire(self) -> _Database:
        with _creating:
            if self._database is None:
                database = _Database(None)
                database.prepare()
                self._database = database
            return self._database


class _SqliteConnection(Connection):
    _database: _Database

    def __init__(self, backend: _Sqlite) -> None:
        self._backend = backend
        self._thread = Thread()

    async def prepare(self) -> None:
        await self._thread.run(self._acquire)

    async def vet(self) -> None:
        await self._thread.run(self._database.vet)

    async def get(self, keys: list[str]) -> list[bytes | None]:
        wanted = json.encode(keys).decode()
        lengths, joined = await self._thread.run(self._database.row, sql.GET, wanted)
        return _values(json.decode(lengths), joined)

    async def scan(self, above: str, below: str, limit: int) -> list[tuple[str, bytes]]:
        index, joined = await self._thread.run(self._database.row, sql.SCAN, above, below, limit)
        keys, lengths = json.decode(index)
        return list(zip(keys, cast(list[bytes], _values(lengths, joined)), strict=True))

    async def apply(self, plan: Plan) -> Outcome | None:
        steps, required = json.encode(plan.steps).decode(), json.encode(plan.required).decode()
        outcome = await self._thread.run(self._database.apply, steps, required, plan)
        return None if outcome is None else Outcome(*json.decode(outcome))

    async def watch(self, ready: Callable[[], None], hear: Callable[[str], None]) -> NoReturn:
        (heard,) = await self._thread.run(self._database.row, sql.LAST_BROADCAST)
        ready()
        while True:
            last, broadcasts = await self._next_broadcasts(heard)
            if last - heard != len(broadcasts):
                raise StoreUnavailable("this worker fell behind the others' notices")
            heard = last
            for broadcast in broadcasts:
                hear(broadcast)

    async def close(self) -> None:
        closed = self._thread.run(self._release)
        self._thread.stop()
        await closed

    async def _next_broadcasts(self, heard: int) -> tuple[int, list[str]]:
        """Polls in the thread, so that the loop is woken only when there is news."""

        def poll() -> tuple[int, list[str]]:
            while self._thread.stop.alive and not loop.is_closed():
                time.sleep(POLL_SECONDS)
                last, broadcasts = self._database.row(sql.BROADCASTS, heard)
                if last is not None:
                    return last, json.decode(broadcasts)
            return heard, []

        loop = asyncio.get_running_loop()
        return await self._thread.run(poll)

    def _acquire(self) -> None:
        self._database = self._backend.acquire()

    def _release(self) -> None:
        if self._backend.persistent:
            self._database.close()


def _values(lengths: list[int], joined: bytes) -> list[bytes | None]:
    return split_values(lengths, unhexlify(joined) if sql.JOINS_IN_HEX else joined)
