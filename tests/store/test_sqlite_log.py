"""SQLite's write-ahead log is copied into the database whole, and loses nothing."""

import asyncio
import os
import random
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from adcp_http.store import Add, Put, StoreUnavailable
from adcp_http.store.backends import sqlite
from adcp_http.store.backends.sqlite import CHECKPOINT, LOG_BYTES
from tests.support.stores import python, until

MEBIBYTE = 2**20
A_FULL_LOG = LOG_BYTES // MEBIBYTE + 1

# Prints each number once it is acknowledged, and the size that the log then has.
WRITER = """
import os

async def main(name, count):
    for number in range(count):
        value = bytes([number % 256]) * 2**20
        await store.commit([Put(f"{name}/{number % 8}", value), Add(name, 1)], durable=False)
        print(number + 1, os.path.getsize(f"{store.file}-wal"))

asyncio.run(main(sys.argv[2], int(sys.argv[3])))
"""


@pytest.fixture
def file(sqlite_url):
    return Path(sqlite_url.removeprefix("sqlite:///"))


def log_size(file):
    return Path(f"{file}-wal").stat().st_size


@pytest.fixture(autouse=True)
def prompt_retries(monkeypatch):
    monkeypatch.setattr(sqlite, "CHECKPOINT_RETRY_SECONDS", 0.3)


def connect(file):
    return closing(sqlite3.connect(file, timeout=0, isolation_level=None))


async def write(store, mebibytes):
    for _ in range(mebibytes):
        await store.commit([Put("large", os.urandom(16) * (MEBIBYTE // 16))], durable=False)


async def until_the_log_restarts(store, file):
    async def restarted():
        await store.commit([Add("looks", 1)], durable=False)
        return log_size(file) <= LOG_BYTES

    await until(restarted)


async def require_whole(store, name, acknowledged):
    count = int((await store.get(name))[0])
    assert acknowledged <= count <= acknowledged + 1
    for number in range(count - 8, count):
        assert await store.get(f"{name}/{number % 8}") == [bytes([number % 256]) * MEBIBYTE]
    with connect(store.file) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
async def test_the_log_restarts_although_workers_never_stop_writing(sqlite_url, opened):
    each = 2 * A_FULL_LOG
    workers = {name: python(WRITER, sqlite_url, name, each) for name in "abc"}
    outputs = [worker.communicate() for worker in workers.values()]

    # On a busy machine, one writer may find another frozen for a while, and says so.
    assert all("is in the way" in line for _, errors in outputs for line in errors.splitlines())
    largest = max(int(size) for output, _ in outputs for size in output.split()[1::2])
    assert LOG_BYTES < largest < 5 * LOG_BYTES
    for name in workers:
        await require_whole(opened(sqlite_url), name, each)


async def test_writers_that_each_add_little_keep_the_log_short(sqlite_url, file, opened):
    await opened(sqlite_url).get("keeps the log from being deleted")
    for _ in range(2 * A_FULL_LOG // 4):
        brief = opened(sqlite_url)
        await write(brief, 4)
        await brief.close()

        assert log_size(file) < LOG_BYTES + 8 * MEBIBYTE


@pytest.mark.slow
async def test_workers_killed_around_a_copy_lose_nothing(sqlite_url, opened):
    chance, store = random.Random(1), opened(sqlite_url)
    await store.get("keeps the log from being deleted")
    for name in "abcd":
        with python(WRITER, sqlite_url, name, 10_000) as worker:
            lines = [worker.stdout.readline() for _ in range(8)]
            while int(lines[-1].split()[1]) <= LOG_BYTES:
                lines.append(worker.stdout.readline())
            lines += [worker.stdout.readline() for _ in range(chance.randrange(6))]
            worker.kill()
            lines += worker.stdout.readlines()

        await require_whole(store, name, int(lines[-1].split()[0]))


async def test_a_long_read_delays_the_copy_but_no_commit(sqlite_url, file, opened, caplog):
    store = opened(sqlite_url)
    await store.commit([Add("n", 1)])
    before = file.read_bytes()
    with connect(file) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM records")
        await write(store, A_FULL_LOG + 2)
        assert await store.commit([Add("n", 1)]) == [2]
        assert log_size(file) > LOG_BYTES
        assert file.read_bytes() == before

    assert caplog.text.count("a long read or a frozen worker is in the way") == 1
    await until_the_log_restarts(store, file)


async def test_nothing_is_copied_without_the_write_lock(sqlite_url, file, opened, monkeypatch):
    """A writer that restarts the log beside a copy loses commits before SQLite 3.51.3."""
    real_connect, copied = sqlite3.connect, []

    class Raced(sqlite3.Connection):
        def execute(self, statement, *parameters):
            if statement != CHECKPOINT or copied:
                return super().execute(statement, *parameters)
            before = file.stat().st_size
            with closing(real_connect(file, isolation_level=None)) as rival:
                rival.execute("BEGIN IMMEDIATE")
                try:
                    return super().execute(statement)
                finally:
                    copied.append(file.stat().st_size - before)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: real_connect(*a, **k, factory=Raced))
    store = opened(sqlite_url)
    await write(store, A_FULL_LOG)
    await until_the_log_restarts(store, file)

    assert copied == [0]


async def test_a_copy_leaves_the_workers_locks_in_place(sqlite_url, file, opened):
    """Without them, the next process to close the store would delete a log that is in use."""
    store = opened(sqlite_url)
    await write(store, A_FULL_LOG)
    await until_the_log_restarts(store, file)

    await asyncio.to_thread(python(WRITER, sqlite_url, "passer-by", 1).communicate)

    assert log_size(file) > 0
    assert await store.commit([Add("passer-by", 1)]) == [2]


# The first sync of the database after the file `fail` appears loses all but its first page.
FAILING_DISK = """
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    struct stat synced, database;
    fstat(descriptor, &synced);
    if (stat(getenv("DATABASE"), &database) || synced.st_ino != database.st_ino || unlink("fail"))
        return syscall(SYS_fsync, descriptor);
    ftruncate(descriptor, 4096);
    ftruncate(descriptor, synced.st_size);
    errno = EIO;
    return -1;
}

int fdatasync(int descriptor) { return fsync(descriptor); }
"""

BOOK_ON_A_FAILING_DISK = """
import os, sqlite3
from adcp_http.store.backends import sqlite

async def write_while(condition):
    while condition(os.path.getsize(f"{store.file}-wal")):
        await store.commit([Put("large", os.urandom(2**20))], durable=False)

async def main(long_read):
    sqlite.CHECKPOINT_RETRY_SECONDS = 0
    await store.commit([Put("booking", b"kept" * 5000)])
    if long_read:
        backup = sqlite3.connect(store.file)
        backup.executescript("BEGIN; SELECT count(*) FROM records")
        await write_while(lambda size: size <= sqlite.LOG_BYTES)
        backup.close()
    open("fail", "w").close()
    await write_while(lambda _: os.path.exists("fail"))
    await write_while(lambda size: size > sqlite.LOG_BYTES)

asyncio.run(main(sys.argv[2] == "True"))
"""


@pytest.mark.parametrize("long_read", [False, True])
async def test_pages_that_a_failed_sync_lost_are_copied_again(
    long_read, sqlite_url, file, opened, monkeypatch, tmp_path
):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "disk.so"]
    subprocess.run(build, input=FAILING_DISK, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "disk.so"))
    monkeypatch.setenv("DATABASE", str(file))

    worker = python(BOOK_ON_A_FAILING_DISK, sqlite_url, long_read)
    _, errors = worker.communicate(timeout=60)

    assert "Cannot copy the log into the store" in errors and worker.returncode == 0
    assert await opened(sqlite_url).get("booking") == [b"kept" * 5000]
    with connect(file) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_deleted_log_is_saved_although_a_connection_opened_as_it_went(
    sqlite_url, file, opened, monkeypatch
):
    store, real_connect = opened(sqlite_url), sqlite3.connect
    await store.commit([Put("booking", b"kept")])

    def connect_too_late(*arguments, **options):
        Path(f"{file}-wal").unlink()
        return real_connect(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(sqlite3, "connect", connect_too_late)
        await store.get("booking")
    await store.close()

    assert await opened(sqlite_url).get("booking") == [b"kept"]


async def test_the_documented_backup_ends_although_a_worker_is_writing(sqlite_url, file, opened):
    with python(WRITER, sqlite_url, "a", 10_000) as worker:
        lines = [worker.stdout.readline() for _ in range(A_FULL_LOG)]
        with connect(file) as database:
            database.execute("VACUUM INTO 'copy.db'")
        worker.kill()

    copy = opened("sqlite:///copy.db")
    (count,) = map(int, await copy.get("a"))
    assert count >= len(lines)
    await require_whole(copy, "a", count)


CRAMPED = """
import os, resource

async def main():
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * 2**20, resource.RLIM_INFINITY))
    for _ in range(40):
        try:
            print(*await store.commit([Add("n", 1), Put("k", os.urandom(2**20))]))
        except StoreUnavailable:
            pass

asyncio.run(main())
"""


async def test_a_log_with_no_room_to_fill_is_copied_sooner(sqlite_url, opened):
    await opened(sqlite_url).get("keeps the log from being deleted")
    output, _ = python(CRAMPED, sqlite_url).communicate(timeout=60)

    totals = list(map(int, output.split()))
    assert totals == list(range(1, len(totals) + 1))
    assert len(totals) > 30


FILL = """
import itertools, os, resource

async def main(room):
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, unlimited))
    for number in itertools.count():
        try:
            await store.commit([Add("n", 1), Put(f"k/{number}", bytes(2**20))], durable=False)
        except StoreUnavailable:
            break
        await asyncio.sleep(0.1 * (os.path.getsize(f"{store.file}-wal") > room * 0.9))
    resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    print(number, *await store.commit([Add("n", 0)]))

asyncio.run(main(int(sys.argv[2])))
"""


@pytest.mark.slow
def test_a_disk_with_no_room_for_the_copy_loses_nothing(sqlite_url, file):
    output, errors = python(FILL, sqlite_url, LOG_BYTES * 5 // 4).communicate(timeout=60)
    acknowledged, counted = map(int, output.split())

    assert "Cannot copy the log into the store" in errors and "Traceback" not in errors
    with connect(file) as database:
        (stored,) = database.execute("SELECT count(*) FROM records WHERE key LIKE 'k/%'").fetchone()
    assert A_FULL_LOG < acknowledged == counted == stored
