"""SQLite's write-ahead log is copied into the database beside the writers, and loses nothing."""

import asyncio
import errno
import fcntl
import os
import random
import shutil
import sqlite3
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from adcp_http.store import Add, Put
from adcp_http.store.backends import sqlite as sqlite_checkpoints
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


def descriptors_beside(file):
    held = (path.resolve() for path in Path("/proc/self/fd").iterdir())
    return sorted(path for path in held if path.parent == file.parent)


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


async def test_the_log_restarts_although_workers_never_stop_writing(sqlite_url, opened):
    each = 2 * A_FULL_LOG
    workers = {name: python(WRITER, sqlite_url, name, each) for name in "abc"}
    outputs = [worker.communicate() for worker in workers.values()]

    assert [errors for _, errors in outputs] == [""] * 3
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


async def test_commits_go_on_while_the_copy_reaches_the_disk(sqlite_url, file, opened, monkeypatch):
    store, syncing, synced = opened(sqlite_url), threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (syncing.set(), synced.wait(60)))
    try:
        await write(store, A_FULL_LOG)
        await until(syncing.is_set)
        assert [await store.commit([Add("n", 1)]) for _ in range(3)] == [[1], [2], [3]]
    finally:
        synced.set()
    await until_the_log_restarts(store, file)


async def test_a_long_read_delays_the_copy_but_no_commit(sqlite_url, file, opened):
    store = opened(sqlite_url)
    await store.commit([Add("n", 1)])
    with connect(file) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM records")
        await write(store, A_FULL_LOG + 8)
        assert await store.commit([Add("n", 1)]) == [2]
        assert log_size(file) > LOG_BYTES

    await until_the_log_restarts(store, file)


@pytest.fixture
def before_each_checkpoint(file, monkeypatch):
    """Takes a function of a rival's connection, and of the one that is about to copy."""
    real_connect, hooks = sqlite3.connect, []

    class Raced(sqlite3.Connection):
        def execute(self, statement, *parameters):
            if statement == CHECKPOINT:
                with closing(real_connect(file, timeout=0, isolation_level=None)) as rival:
                    hooks[0](rival, super())
            return super().execute(statement, *parameters)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: real_connect(*a, **k, factory=Raced))
    return hooks.append


def write_if_allowed(rival, _copier=None):
    with suppress(sqlite3.OperationalError):
        rival.execute("INSERT INTO broadcasts VALUES (NULL, 0, '')")


async def test_the_log_restarts_although_a_writer_cuts_in_on_every_copy(
    sqlite_url, file, opened, before_each_checkpoint
):
    before_each_checkpoint(write_if_allowed)
    store = opened(sqlite_url)
    await write(store, A_FULL_LOG)

    await until_the_log_restarts(store, file)
    assert log_size(file) == LOG_BYTES


async def test_nothing_is_copied_from_a_log_that_restarted_meanwhile(
    sqlite_url, file, opened, before_each_checkpoint
):
    """That race loses commits before SQLite 3.51.3."""
    copied_after_a_restart = []

    def salt():
        with Path(f"{file}-wal").open("rb") as log:
            return log.read(24)[16:]

    @before_each_checkpoint
    def try_to_restart(rival, copier):
        before = salt()
        rival.execute(CHECKPOINT).fetchone()
        write_if_allowed(rival)
        _, _, copied = copier.execute(CHECKPOINT).fetchone()
        copied_after_a_restart.append(salt() != before and copied > 0)

    store = opened(sqlite_url)
    await write(store, 1)
    while log_size(file) <= LOG_BYTES and not copied_after_a_restart:
        await write(store, 1)
    await store.close()

    assert set(copied_after_a_restart) == {False}


async def test_a_copy_leaves_the_workers_locks_in_place(sqlite_url, file, opened):
    """Without them, the next process to close the store would delete a log that is in use."""
    store = opened(sqlite_url)
    await write(store, A_FULL_LOG)
    await until_the_log_restarts(store, file)

    await asyncio.to_thread(python(WRITER, sqlite_url, "passer-by", 1).communicate)

    assert log_size(file) > 0
    assert await store.commit([Add("passer-by", 1)]) == [2]


async def test_pages_that_a_failed_sync_lost_are_copied_again(
    sqlite_url, file, opened, before_each_checkpoint, monkeypatch, caplog
):
    before_each_checkpoint(write_if_allowed)  # so that SQLite leaves the syncing to us
    store, real_fsync = opened(sqlite_url), os.fsync

    def lose_all_but_the_first_page(descriptor):
        monkeypatch.setattr(os, "fsync", real_fsync)
        os.pwrite(descriptor, bytes(os.fstat(descriptor).st_size - 4096), 4096)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", lose_all_but_the_first_page)
    await store.commit([Put("booking", b"kept" * 5000)])
    while log_size(file) <= LOG_BYTES:
        await write(store, 1)
    await until(lambda: "Input/output error" in caplog.text)
    await until_the_log_restarts(store, file)
    await store.close()

    assert await store.get("booking") == [b"kept" * 5000]
    with connect(file) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_worker_frozen_in_its_turn_to_copy_holds_up_nobody(
    sqlite_url, file, opened, monkeypatch, caplog
):
    monkeypatch.setattr(sqlite_checkpoints, "STALLED_SECONDS", 0)
    monkeypatch.setattr(sqlite_checkpoints, "BRAKE_SECONDS", 3600)
    store, watcher = opened(sqlite_url), opened(sqlite_url)
    await watcher.get("keeps the log from being deleted")
    with Path(f"{file}-wal").open("rb") as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        await write(store, 2 * A_FULL_LOG + 2)
        await store.close()

    assert caplog.text.count("a frozen worker is in the way") == 1
    await until_the_log_restarts(store, file)


async def test_a_deleted_store_is_let_go_at_the_next_copy(sqlite_url, file, opened):
    store = opened(sqlite_url)
    for _ in range(3):
        shutil.rmtree(file.parent, ignore_errors=True)
        await write(store, A_FULL_LOG)
        await store.close()

    assert descriptors_beside(file) == [file]


async def test_later_copies_reuse_the_descriptors_of_the_first(sqlite_url, file, opened):
    store, held = opened(sqlite_url), []
    for _ in range(3):
        await write(store, A_FULL_LOG)
        await until_the_log_restarts(store, file)
        await until(lambda: all(each.name != "adcp-checkpoint" for each in threading.enumerate()))
        held.append(descriptors_beside(file))

    assert held[0] == held[-1]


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


def test_a_disk_with_no_room_for_the_copy_loses_nothing(sqlite_url, file):
    output, errors = python(FILL, sqlite_url, LOG_BYTES * 5 // 4).communicate(timeout=60)
    acknowledged, counted = map(int, output.split())

    assert "Cannot copy the log into the store" in errors and "Traceback" not in errors
    with connect(file) as database:
        (stored,) = database.execute("SELECT count(*) FROM records WHERE key LIKE 'k/%'").fetchone()
    assert A_FULL_LOG < acknowledged == counted == stored
