"""SQLite, in a file that one machine's workers share, or in memory.

Each call into `sqlite3` gives up the GIL, and beside a busy event loop it can take milliseconds to
get it back. So a read returns one row, and a batch of commits is one statement, carried out by
triggers: no Python runs while a commit holds the write lock.
"""

import asyncio
import logging
import math
import os
import sqlite3
import threading
import time
import weakref
from abc import abstractmethod
from binascii import unhexlify
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar, cast

from msgspec import json

from adcp_http.store.backends.base import (
    ADD,
    CHECK,
    DELETE,
    FORMAT,
    NOTIFY,
    PAGE_BYTES,
    PAGE_RECORDS,
    PUT,
    PUT_UNLISTED,
    TIMEOUT,
    Backend,
    Connection,
    Outcome,
    Plan,
    Range,
    Record,
    Rows,
    StoreRefused,
    require_format,
    split_values,
    sql_text,
    store_lost,
)
from adcp_http.store.base import StoreUnavailable

log = logging.getLogger(__name__)

OLDEST = (3, 24)
"""The first with `ON CONFLICT DO UPDATE`."""
BUSY_SECONDS = 0.003
"""SQLite's own waits grow to 100 ms, which starves a worker. Short ones, repeated, are fairer."""
POLL_SECONDS = 0.02
CHECKPOINT_WAIT_SECONDS = 0.5
"""How long a checkpoint waits for readers, while writers wait for it."""
CHECKPOINT_RETRY_SECONDS = 10.0
NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR

T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]

APPLICATION_ID = int.from_bytes(b"AdCP")
LOG_BYTES = 16 * 2**20
"""The log's file is cut back to this when the log restarts, so a larger one is due to be copied."""
_NOW = "((julianday('now') - 2440587.5) * 86400)"
_BEGIN, _SWEEP = -1, -2
UNMET = "unmet"
_BROADCAST_SECONDS = 10

IDENTIFY = """
SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
FROM pragma_application_id, pragma_user_version
"""

LAY_OUT = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS broadcasts (id INTEGER PRIMARY KEY, sent REAL, text TEXT);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_LIVE = "key = new.key AND (expires IS NULL OR expires > new.now)"
_UNOPPOSED = "NOT EXISTS (SELECT 1 FROM conflicts WHERE number = new.number)"

SET_UP = f"""
PRAGMA temp_store = MEMORY;
PRAGMA fullfsync = ON;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = {LOG_BYTES};

CREATE TEMP TABLE conflicts (number INTEGER PRIMARY KEY, step INTEGER);
CREATE TEMP TABLE totals (step INTEGER PRIMARY KEY, total INTEGER);
CREATE TEMP TABLE swept (count INTEGER);
CREATE TEMP VIEW steps (step, number, kind, key, value, ttl, now) AS SELECT 0, 0, 0, 0, 0, 0, 0;

CREATE TEMP TRIGGER on_begin INSTEAD OF INSERT ON steps WHEN new.kind = {_BEGIN} BEGIN
    SELECT RAISE(ABORT, '{UNMET}') WHERE new.value;
    DELETE FROM conflicts;
    DELETE FROM totals;
    DELETE FROM swept;
END;

CREATE TEMP TRIGGER on_check INSTEAD OF INSERT ON steps
WHEN new.kind = {CHECK} AND new.value IS NOT (SELECT value FROM records WHERE {_LIVE}) BEGIN
    INSERT OR IGNORE INTO conflicts VALUES (new.number, new.step);
END;

CREATE TEMP TRIGGER on_put INSTEAD OF INSERT ON steps
WHEN new.kind IN ({PUT}, {PUT_UNLISTED}) AND {_UNOPPOSED} BEGIN
    INSERT INTO records VALUES (new.key, new.now + new.ttl, new.value)
    ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value;
END;

CREATE TEMP TRIGGER on_delete INSTEAD OF INSERT ON steps
WHEN new.kind = {DELETE} AND {_UNOPPOSED} BEGIN
    DELETE FROM records WHERE key = new.key;
END;

CREATE TEMP TRIGGER on_add INSTEAD OF INSERT ON steps WHEN new.kind = {ADD} AND {_UNOPPOSED} BEGIN
    DELETE FROM records WHERE key = new.key AND expires <= new.now;
    INSERT INTO totals VALUES (new.step, CAST(new.value AS INTEGER) + coalesce((
        SELECT CAST(value AS INTEGER) FROM records WHERE key = new.key
        AND value = CAST(CAST(value AS INTEGER) % 1000000000000000000 AS BLOB)
    ), 0));
    INSERT INTO records VALUES (
        new.key, new.now + new.ttl, (SELECT CAST(total AS BLOB) FROM totals WHERE step = new.step)
    ) ON CONFLICT (key) DO UPDATE SET value = excluded.value;
END;

CREATE TEMP TRIGGER on_notify INSTEAD OF INSERT ON steps
WHEN new.kind = {NOTIFY} AND {_UNOPPOSED} BEGIN
    INSERT INTO broadcasts (sent, text) VALUES (new.now, new.key);
END;

-- The last broadcast stays, so that ids never repeat and a gap shows a listener what it missed.
CREATE TEMP TRIGGER on_sweep INSTEAD OF INSERT ON steps WHEN new.kind = {_SWEEP} BEGIN
    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE expires <= new.now LIMIT new.number
    );
    INSERT INTO swept VALUES (changes());
    DELETE FROM broadcasts
    WHERE id < min((SELECT min(id) FROM broadcasts) + new.number, (SELECT max(id) FROM broadcasts))
    AND sent < new.now - {_BROADCAST_SECONDS};
    INSERT INTO swept VALUES (changes());
END;
"""

_NUMBER, _KIND, _KEY, _START, _LENGTH, _TTL = (f"json_extract(value, '$[{n}]')" for n in range(6))

APPLY = f"""
INSERT INTO steps
SELECT NULL, NULL, {_BEGIN}, NULL, EXISTS (
    SELECT 1 FROM json_each(:required) AS required
    WHERE CAST(required.value AS BLOB) IS NOT (SELECT value FROM records WHERE key = required.key)
), NULL, NULL
UNION ALL
SELECT key, {_NUMBER}, {_KIND}, {_KEY},
    CASE {_LENGTH} WHEN -1 THEN NULL WHEN 0 THEN x'' ELSE substr(:values, {_START}, {_LENGTH}) END,
    {_TTL}, {_NOW}
FROM json_each(:steps)
UNION ALL
SELECT NULL, :sweep, {_SWEEP}, NULL, NULL, NULL, {_NOW} WHERE :sweep
"""

OUTCOME = """
SELECT json_array(
    json((SELECT json_group_array(step) FROM conflicts)),
    json((SELECT json_group_array(total) FROM (SELECT total FROM totals ORDER BY step))),
    (SELECT coalesce(max(count), 0) FROM swept)
)
"""

JOINS_IN_HEX = sqlite3.sqlite_version_info < (3, 37)
"""Until then, `group_concat` ended its result at the first NUL."""
_PIECE = "hex(records.value)" if JOINS_IN_HEX else "records.value"
_JOINED = f"coalesce(CAST(group_concat({_PIECE}, '') AS BLOB), x'')"
_UNEXPIRED = f"(expires IS NULL OR expires > {_NOW})"

GET = f"""
SELECT json_group_array(coalesce(length(records.value), -1)), {_JOINED}
FROM json_each(?) AS wanted LEFT JOIN records ON records.key = wanted.value AND {_UNEXPIRED}
"""

SCAN = f"""
SELECT json_array(json_group_array(key), json_group_array(length(value))), {_JOINED} FROM (
    SELECT key, value FROM records WHERE key >= ? AND key < ? AND {_UNEXPIRED} ORDER BY key LIMIT ?
) AS records
"""

_RECORDS = f"SELECT key, value, expires - {_NOW} FROM records WHERE {_UNEXPIRED}"
DUMP = f"{_RECORDS} AND key >= ? ORDER BY key LIMIT {PAGE_RECORDS}"
LOOK_UP = f"{_RECORDS} AND key IN (SELECT value FROM json_each(?))"
COUNT = "SELECT count(*) FROM records"

_WRITES = {"INSERT": "new", "UPDATE": "new", "DELETE": "old"}
UNFENCE = "".join(f"DROP TRIGGER IF EXISTS fence_{write};" for write in _WRITES)

LAST_BROADCAST = "SELECT coalesce(max(id), 0) FROM broadcasts"
BROADCASTS = "SELECT max(id), json_group_array(text) FROM broadcasts WHERE id > ?"

CHECKPOINT = "PRAGMA wal_checkpoint(RESTART)"

_HELD_UP = "a long read or a frozen worker is in the way"
_LOG_LOST = (
    "its -wal or -shm file has been deleted or replaced, so a retry could book twice. Stop every"
    " worker with SIGTERM, which lets the last one save what the file held, and only then start"
    " them again"
)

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
        self.connections = 0
        self.log_lost = False
        self._inodes: dict[Path, int] = {}
        self._lock = threading.RLock()  # The collector may close a connection at any time.

    def add(self) -> None:
        """Counts a new connection, unless it may have other files open than the rest."""
        with self._lock:
            self.require_all()
            for file in self.database, self.log, self.index:
                self._inodes.setdefault(file, file.stat().st_ino)
            self.connections += 1

    def close(self, db: sqlite3.Connection) -> None:
        """The last to close saves the log and deletes it. Two at once would each leave it be."""
        with self._lock:
            db.close()
            self.connections -= 1
            if not self.connections:
                del self._inodes[self.log], self._inodes[self.index]

    def size(self, file: Path) -> int | None:
        """None if it is no longer the file that was opened."""
        try:
            found = file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_size if found.st_ino == self._inodes.get(file, found.st_ino) else None

    def require(self, file: Path) -> int:
        """Returns its size."""
        if (size := self.size(file)) is not None:
            return size
        if file == self.database:
            raise store_lost("its file has been deleted, moved or replaced")
        self.require(self.database)
        self.log_lost = True
        raise StoreRefused(_LOG_LOST)

    def require_all(self) -> None:
        """A connection that made a second log or index beside the others' would corrupt them."""
        with self._lock:
            for file in list(self._inodes):
                self.require(file)
        if self.log_lost:
            raise StoreRefused(_LOG_LOST)


class _Database:
    """A `sqlite3` connection. Every method blocks."""

    def __init__(self, files: _Files | None) -> None:
        self._files = files
        self._lock = threading.Lock()
        self._durable: bool | None = None
        self._log_may_be_full = True
        self._checkpoint_after = 0.0
        self._warned = False
        self._db = sqlite3.connect(
            files.database if files else ":memory:",
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            self._prepare()
            if files:
                files.add()
        except BaseException:
            self._db.close()  # Left open, it would keep the others from being the last to close.
            raise
        close = partial(files.close, self._db) if files else self._db.close
        self._close = weakref.finalize(self, close)
        self._close.atexit = False

    def _prepare(self) -> None:
        if sqlite3.sqlite_version_info < OLDEST:
            raise StoreRefused(
                f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.24 or"
                " later: use a newer Python image, or PostgreSQL"
            )
        application, version, tables = self.row(IDENTIFY)
        if tables and application != APPLICATION_ID:
            raise StoreRefused("it is another program's database: name a file of its own")
        require_format(version)
        if self.row("PRAGMA journal_mode = WAL")[0] not in ("wal", "memory"):
            raise StoreRefused("its file system does not support WAL: use a local disk")
        if not tables:
            _retry_while_busy(self._db.executescript, LAY_OUT)
        _retry_while_busy(self._db.executescript, SET_UP)
        self.row(IDENTIFY)  # After a change to WAL, a read makes the log and its index.

    def row(self, query: str, *parameters: object) -> Any:
        return self.rows(query, [parameters])[0]

    def rows(self, query: str, runs: Sequence[Sequence[object]]) -> list[Any]:
        """The query's one row for each set of parameters."""
        with self._lock:
            if self._files:
                self._files.require(self._files.database)
            return [_retry_while_busy(self._db.execute, query, each).fetchone() for each in runs]

    def records(self, query: str, parameter: str, most_bytes: float) -> list[Record]:
        page, size = [], 0
        with self._lock, closing(_retry_while_busy(self._db.execute, query, [parameter])) as rows:
            for record in rows:
                page.append(record)
                if (size := size + len(record[1])) >= most_bytes:
                    break
        return page

    def alter(self, statements: str) -> None:
        with self._lock:
            self._db.execute("PRAGMA synchronous = FULL")
            self._durable = True
            _retry_while_busy(self._db.executescript, f"BEGIN IMMEDIATE; {statements} COMMIT;")

    def apply(self, steps: str, required: str, plan: Plan) -> str | None:
        with self._lock:
            if files := self._files:
                files.require(files.database)
                if self._log_may_be_full and self._is_checkpoint_due(files):
                    self._checkpoint(files)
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
                _retry_while_busy(self._db.execute, APPLY, parameters)
            except sqlite3.IntegrityError as error:
                if str(error) == UNMET:
                    return None
                raise
            except sqlite3.OperationalError as error:
                if files and error.sqlite_errorcode & 0xFF in NO_ROOM:
                    self._checkpoint(files)  # A log that restarts needs no new space.
                raise
            if files:
                self._log_may_be_full = files.require(files.log) > LOG_BYTES
                if not self._log_may_be_full:
                    self._checkpoint_after, self._warned = 0.0, False
            return cast(str, self._db.execute(OUTCOME).fetchone()[0])

    def vet(self) -> None:
        if self._files:
            self._files.require_all()

    def close(self) -> None:
        """Only the connections that have a deleted log open can save what it holds."""
        files = self._files
        if files and files.size(files.log) is None and files.size(files.index):
            self._checkpoint(files)
        self._close()

    def _is_checkpoint_due(self, files: _Files) -> bool:
        return time.monotonic() >= self._checkpoint_after and files.require(files.log) > LOG_BYTES

    def _checkpoint(self, files: _Files) -> None:
        try:
            if not _checkpoint_whole_log(self._db, files.database):
                time.sleep(POLL_SECONDS)  # Another worker is at it, and needs the write lock.
        except (OSError, sqlite3.Error) as error:
            if not self._warned:
                self._warned = True
                log.warning("Cannot copy the log into the store %s: %s", files.database, error)
        self._checkpoint_after = time.monotonic() + CHECKPOINT_RETRY_SECONDS


def _checkpoint_whole_log(db: sqlite3.Connection, file: Path) -> bool:
    """Copies all of the log under the write lock, or counts none of it as copied.

    A checkpoint that tires of waiting for a lock carries on without it, and either way can lose
    commits. So one that has not begun to write after half its time is interrupted.

    - Without the write lock, it meets the "WAL-reset bug" of SQLite before 3.51.3.
    - Held up by a reader, it counts part of the log as copied, and does not sync. If the next sync
      fails, that part may be gone, and is never copied again.
    """
    modified, ended = file.stat().st_mtime_ns, threading.Event()

    def interrupt_while_waiting() -> None:
        while not ended.wait(CHECKPOINT_WAIT_SECONDS / 2):
            with suppress(OSError):
                if file.stat().st_mtime_ns != modified:
                    return
            db.interrupt()

    watchdog = threading.Thread(target=interrupt_while_waiting, daemon=True)
    db.execute(f"PRAGMA busy_timeout = {CHECKPOINT_WAIT_SECONDS * 1000:.0f}")
    watchdog.start()
    try:
        busy, logged, _ = db.execute(CHECKPOINT).fetchone()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT:
            raise TimeoutError(_HELD_UP) from None
        raise
    finally:
        ended.set()
        watchdog.join()
        db.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000:.0f}")
    if busy and logged >= 0:
        raise TimeoutError(_HELD_UP)
    return not busy


def _retry_while_busy(call: Callable[..., T], *arguments: object) -> T:
    """A statement that could not get its lock has done nothing."""
    deadline = time.monotonic() + TIMEOUT * 0.75
    while True:
        try:
            return call(*arguments)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(BUSY_SECONDS / 10)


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
        self._files = _Files(file)

    async def close(self) -> None:
        files, self._files = self._files, _Files(self.file)
        # A connection that failed closes in the background, and may be saving the log.
        deadline = time.monotonic() + TIMEOUT
        while files.log_lost and files.connections and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)

    def acquire(self) -> _Database:
        files = self._files
        files.require_all()
        with _creating:
            for folder in reversed(self.file.parents):
                if not folder.exists():
                    folder.mkdir(0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.close(os.open(self.file.resolve(), os.O_CREAT | os.O_EXCL, 0o600))
        return _Database(files)


class SqliteMemory(_Sqlite):
    """All connections share one database, which lasts as long as the store object."""

    name = "memory://"
    persistent = False

    def __init__(self) -> None:
        self._database: _Database | None = None

    def acquire(self) -> _Database:
        with _creating:
            if self._database is None:
                self._database = _Database(None)
            return self._database


class _SqliteConnection(Connection):
    _database: _Database

    def __init__(self, backend: _Sqlite) -> None:
        self._backend = backend
        self._thread = _Thread()

    async def prepare(self) -> None:
        await self._thread.run(self._acquire)

    async def vet(self) -> None:
        await self._thread.run(self._database.vet)

    async def get(self, keys: list[str]) -> list[bytes | None]:
        wanted = json.encode(keys).decode()
        lengths, joined = await self._thread.run(self._database.row, GET, wanted)
        return _values(json.decode(lengths), joined)

    async def scan(self, ranges: Sequence[Range]) -> list[Rows]:
        pages = []
        for index, joined in await self._thread.run(self._database.rows, SCAN, ranges):
            keys, lengths = json.decode(index)
            pages.append(list(zip(keys, cast(list[bytes], _values(lengths, joined)), strict=True)))
        return pages

    async def apply(self, plan: Plan) -> Outcome | None:
        steps, required = json.encode(plan.steps).decode(), json.encode(plan.required).decode()
        outcome = await self._thread.run(self._database.apply, steps, required, plan)
        return None if outcome is None else Outcome(*json.decode(outcome))

    async def watch(self, ready: Callable[[], None], hear: Callable[[str], None]) -> NoReturn:
        (heard,) = await self._thread.run(self._database.row, LAST_BROADCAST)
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

    async def count(self) -> int:
        return cast(int, (await self._thread.run(self._database.row, COUNT))[0])

    async def dump(self) -> AsyncIterator[list[Record]]:
        above = ""
        while page := await self._thread.run(self._database.records, DUMP, above, PAGE_BYTES):
            above = page[-1][0] + "\x01"
            yield page

    async def look_up(self, keys: list[str]) -> list[Record]:
        wanted = json.encode(keys).decode()
        return await self._thread.run(self._database.records, LOOK_UP, wanted, math.inf)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[None]:
        await self._thread.run(self._database.row, "BEGIN")
        try:
            await self.get([""])  # The first read takes the snapshot.
            yield
        finally:
            await self._thread.run(self._database.row, "ROLLBACK")

    async def fence(self, exempt: str, reason: str) -> None:
        triggers = "".join(
            f"""CREATE TRIGGER fence_{write} BEFORE {write} ON records
            WHEN {row}.key != {sql_text(exempt)}
            BEGIN SELECT RAISE(ABORT, {sql_text(reason)}); END;"""
            for write, row in _WRITES.items()
        )
        await self._thread.run(self._database.alter, UNFENCE + triggers)

    async def unfence(self) -> None:
        await self._thread.run(self._database.alter, UNFENCE)

    async def _next_broadcasts(self, heard: int) -> tuple[int, list[str]]:
        """Polls in the thread, so that the loop is woken only when there is news."""

        def poll() -> tuple[int, list[str]]:
            while self._thread.stop.alive and not loop.is_closed():
                time.sleep(POLL_SECONDS)
                last, broadcasts = self._database.row(BROADCASTS, heard)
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


class _Thread:
    """Runs one connection's calls in order. An executor would cost more, and delay exit."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[_Job | None]()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False
        threading.Thread(target=_work, args=[self._jobs], name="adcp-store", daemon=True).start()

    def run(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        result = asyncio.get_running_loop().create_future()
        self._jobs.put((result, function, arguments))
        return result


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job


def _run(result: asyncio.Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    try:
        value, error = function(*arguments), None
    except Exception as raised:
        value, error = None, raised
    with suppress(RuntimeError):  # The loop has closed.
        result.get_loop().call_soon_threadsafe(_settle, result, value, error)


def _settle(result: asyncio.Future[Any], value: object, error: Exception | None) -> None:
    if result.done():
        return
    if error is None:
        result.set_result(value)
    else:
        result.set_exception(error)


def _values(lengths: list[int], joined: bytes) -> list[bytes | None]:
    return split_values(lengths, unhexlify(joined) if JOINS_IN_HEX else joined)
