"""SQLite, in a file that one machine's workers share, or in memory."""

import asyncio
import logging
import os
import sqlite3
import threading
import time
import weakref
from abc import abstractmethod
from binascii import unhexlify
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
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
    PUT,
    PUT_UNLISTED,
    TIMEOUT,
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

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class Thread:
    def __init__(self) -> None:
        self._jobs = SimpleQueue[_Job | None]()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False
        threading.Thread(target=_work, args=[self._jobs], name="adcp-store", daemon=True).start()

    def run(self, function: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        result = asyncio.get_running_loop().create_future()
        self._jobs.put((result, function, arguments))
        return result


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job


def _run(
    result: asyncio.Future[Result], function: Callable[..., Result], arguments: tuple[Any, ...]
) -> None:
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


# The SQL of the SQLite back end.
#
# Each call into `sqlite3` gives up the GIL, and beside a busy event loop it can take milliseconds
# to get it back. So a read returns one row, and a group of commits is one statement, carried out by
# triggers: no Python runs while a commit holds the write lock.

APPLICATION_ID = int.from_bytes(b"AdCP")
LOG_BYTES = 64 * 2**20
"""The log's file is cut back to this when the log restarts, so a larger one is due to be copied."""
_NOW = "((julianday('now') - 2440587.5) * 86400)"
_BEGIN, _SWEEP, _REQUIRE = -1, -2, -3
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
    DELETE FROM conflicts;
    DELETE FROM totals;
    DELETE FROM swept;
END;

CREATE TEMP TRIGGER on_require INSTEAD OF INSERT ON steps
WHEN new.kind = {_REQUIRE} AND new.value IS NOT (SELECT value FROM records WHERE key = new.key)
BEGIN
    SELECT RAISE(ABORT, '{UNMET}');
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
SELECT NULL, NULL, {_BEGIN}, NULL, NULL, NULL, NULL
UNION ALL
SELECT NULL, NULL, {_REQUIRE}, key, CAST(value AS BLOB), NULL, NULL FROM json_each(:required)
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

LAST_BROADCAST = "SELECT coalesce(max(id), 0) FROM broadcasts"
BROADCASTS = "SELECT max(id), json_group_array(text) FROM broadcasts WHERE id > ?"

SET_UP_COPIER = "PRAGMA fullfsync = ON; PRAGMA synchronous = FULL"
HOLD_A_SNAPSHOT = "BEGIN; SELECT count(*) FROM sqlite_master"
HOLD_OFF_WRITERS = "BEGIN IMMEDIATE"
CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"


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


ROUNDS = 3
"""Of copying beside the writers. Each has only what they added during the one before."""
_COPIED_COUNT_AT = 96
"""The place of `nBackfill` in the `-shm` file: see SQLite's "WAL-mode File Format"."""

_kept_open: dict[Path, int] = {}
_opening = threading.Lock()


def copy_log(file: Path) -> bool:
    """If it succeeds, the next commit starts the log afresh. A long read can prevent that."""
    with _connect(file) as guard, _connect(file) as copier:
        patiently(copier.executescript, SET_UP_COPIER)
        if not CAN_TAKE_TURNS:  # Then the write lock keeps the other workers out.
            return _copy(guard, HOLD_OFF_WRITERS, copier)
        database = _descriptor(file)
        try:
            for _ in range(ROUNDS):
                _copy(guard, HOLD_A_SNAPSHOT, copier)
                # SQLite syncs the file only once nothing is left, which is when writers wait.
                os.fsync(database)
            return _copy(guard, HOLD_OFF_WRITERS, copier)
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
        busy, logged, copied = copier.execute(CHECKPOINT).fetchone()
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


# Decides when SQLite's write-ahead log is copied into its database, and by which worker.
#
# SQLite would do this inside a commit. In a large store every random key is on a page of its own,
# so that would hold up every writer while thousands of scattered pages reach the disk.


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
        application, version, tables = self.row(IDENTIFY)
        if tables and application != APPLICATION_ID:
            raise StoreRefused("it is another program's database: name a file of its own")
        require_format(version)
        if self.row("PRAGMA journal_mode = WAL")[0] not in ("wal", "memory"):
            raise StoreRefused("its file system does not support WAL: use a local disk")
        if not tables:
            patiently(self._db.executescript, LAY_OUT)
        patiently(self._db.executescript, SET_UP)
        if self._files:
            self.row(IDENTIFY)  # After a change to WAL, a read makes the log and its index.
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
                patiently(self._db.execute, APPLY, parameters)
            except sqlite3.IntegrityError as error:
                if str(error) == UNMET:
                    return None
                raise
            except sqlite3.OperationalError as error:
                if self._checkpoints and error.sqlite_errorcode & 0xFF in NO_ROOM:
                    self._checkpoints.make_room()
                raise
            if self._files and self._checkpoints:
                self._checkpoints.keep_up(self._files.require(self._files.log))
            return cast(str, self._db.execute(OUTCOME).fetchone()[0])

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
        lengths, joined = await self._thread.run(self._database.row, GET, wanted)
        return _values(json.decode(lengths), joined)

    async def scan(self, above: str, below: str, limit: int) -> list[tuple[str, bytes]]:
        index, joined = await self._thread.run(self._database.row, SCAN, above, below, limit)
        keys, lengths = json.decode(index)
        return list(zip(keys, cast(list[bytes], _values(lengths, joined)), strict=True))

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


def _values(lengths: list[int], joined: bytes) -> list[bytes | None]:
    return split_values(lengths, unhexlify(joined) if JOINS_IN_HEX else joined)
