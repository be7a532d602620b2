"""A store that is lost, hung, read-only or full, and then is well again."""

import asyncio
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from adcp_http.store import Add, Notify, Put, StoreUnavailable, batches
from adcp_http.store.connections import Reconnector
from tests.support.services import PostgresServer, RedisServer
from tests.support.stores import python, until


@pytest.fixture(scope="module")
def own_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def own_postgresql():
    # Left to itself, this server would lose its last ten seconds when killed.
    with PostgresServer(synchronous_commit="off", wal_writer_delay="10s") as server:
        yield server


@pytest.fixture(params=["redis", "postgresql"])
def server(request):
    return request.getfixturevalue(f"own_{request.param}")


async def all_unavailable(*calls):
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(result) for result in results] == [StoreUnavailable] * len(calls)


@pytest.mark.slow
async def test_acknowledged_commits_and_listeners_outlive_a_killed_server(server, opened):
    url, heard = server.fresh_url(), []
    store = opened(url)
    await store.listen("c", heard.append)
    await store.commit([Put("claim", b"")], durable=False)
    await asyncio.gather(store.commit([], durable=False), store.commit([Put("booking", b"1")]))

    server.kill()
    try:
        await all_unavailable(store.get("k"), store.scan("", limit=1), store.commit([Add("n", 1)]))
        await all_unavailable(opened(url).listen("c", print))
    finally:
        server.start()

    assert await store.get("booking", "n") == [b"1", None]
    await until(lambda: heard == [None])
    await opened(url).commit([Notify("c", "back")])
    await until(lambda: heard == [None, "back"])


async def test_a_restart_between_calls_goes_unnoticed(server, opened):
    store = opened(server.fresh_url())
    await store.commit([Add("n", 1)])

    await asyncio.to_thread(server.stop)
    await asyncio.to_thread(server.start)

    await until(lambda: store.get("n"))
    assert await store.commit([Add("n", 1)]) == [2]


@pytest.mark.slow
async def test_a_hung_server_is_given_up_on_and_no_commit_is_repeated(server, opened):
    store, heard = opened(server.fresh_url()), []
    await store.listen("c", heard.append)
    await store.commit([Add("n", 1)])

    server.pause()
    try:
        commits = [store.commit([Add("n", 1), Notify("c", "sent")])]
        await all_unavailable(*commits, *[store.scan("", limit=1) for _ in range(100)])
    finally:
        server.resume()

    assert heard[0] is None
    assert await store.commit([Add("n", 10)]) in ([11], [12])


@pytest.mark.slow
async def test_a_stalled_event_loop_is_not_mistaken_for_a_hung_store(store):
    await store.commit([])
    commit = asyncio.create_task(store.commit([Add("n", 1)]))
    for _ in range(2):
        await asyncio.sleep(0)
    time.sleep(5)

    assert await commit == [1]


async def test_a_full_redis_writes_nothing_and_still_reads(own_redis, opened):
    store = opened(own_redis.fresh_url())
    await store.commit([Put("old", b"1")])
    with own_redis.client() as redis:
        redis.config_set("maxmemory", 1)
        try:
            await all_unavailable(store.commit([Put("a", b""), Add("b", 1)]))
            assert await store.scan("", limit=5) == [("old", b"1")]
        finally:
            redis.config_set("maxmemory", 0)

    assert await store.commit([Add("b", 1)]) == [1]


@pytest.mark.slow
async def test_a_full_disk_leaves_no_half_commit_in_postgresql(opened):
    # The limit is on each file, and leaves room for a segment of the server's log.
    with PostgresServer(file_size_limit=17 * 2**20) as server:
        store, acknowledged = opened(server.url), 0
        with pytest.raises(StoreUnavailable, match="could not extend file"):
            while acknowledged < 100:
                await store.commit([Add("n", 1), Put(f"k/{acknowledged}", os.urandom(2**20))])
                acknowledged += 1

        assert len(await store.scan("k/", limit=100)) == acknowledged > 0
        assert await store.commit([Add("n", 0)]) == [acknowledged]
        await store.close()


async def test_a_read_only_postgresql_refuses_commits(own_postgresql, opened):
    url = own_postgresql.fresh_url()
    store, alter = opened(url), f"ALTER DATABASE {url.rpartition('/')[2]}"
    await store.commit([Put("old", b"1")])
    await store.close()

    own_postgresql.sql(f"{alter} SET default_transaction_read_only = on")
    with pytest.raises(StoreUnavailable, match="read-only"):
        await store.commit([Add("n", 1)])
    assert await store.get("old") == [b"1"]
    own_postgresql.sql(f"{alter} RESET ALL")

    assert await store.commit([Add("n", 1)]) == [1]


FILL = """
import itertools, resource

async def main():
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, unlimited))
    for number in itertools.count():
        try:
            await store.commit([Add("n", 1), Put(f"k/{number}", bytes(30_000))])
        except StoreUnavailable:
            break
    print(number, len(await store.scan("k/", limit=1000)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    print(*await store.commit([Add("n", 0)]))

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_full_disk_leaves_no_half_commit_in_sqlite(sqlite_url):
    output, errors = python(FILL, sqlite_url).communicate(timeout=60)
    acknowledged, stored, counted = map(int, output.split())

    assert 0 < acknowledged == stored == counted
    assert "Cannot use the store" in errors


@pytest.mark.slow
async def test_a_held_sqlite_lock_stops_commits_but_not_reads(sqlite_url, opened):
    store = opened(sqlite_url)
    await store.commit([Add("n", 1)])
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as holder:
        holder.execute("BEGIN IMMEDIATE")
        await all_unavailable(store.commit([Add("n", 1)]))
        assert await store.get("n") == [b"1"]

    assert await store.commit([Add("n", 1)]) == [2]


async def test_nothing_is_acknowledged_into_a_deleted_sqlite_file(opened):
    store = opened("sqlite:///data/adcp.db")
    await store.commit([Add("n", 1)])
    shutil.rmtree("data")

    for _ in range(3):
        with pytest.raises(StoreUnavailable, match="deleted, moved or replaced"):
            await store.commit([Add("n", 1)])
    assert not Path("data").exists()


async def test_a_file_that_is_no_database_is_left_alone(opened):
    Path("notes.txt").write_text("Not a database. " * 100)

    with pytest.raises(StoreUnavailable, match=r"notes\.txt: file is not a database"):
        await opened("sqlite:///notes.txt").commit([Put("k", b"")])
    assert Path("notes.txt").read_text() == "Not a database. " * 100


async def test_a_sqlite_listener_that_fell_behind_is_told_to_look_again(sqlite_url, opened):
    heard = []
    await opened(sqlite_url).listen("c", heard.append)
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as database, database:
        database.execute("INSERT INTO broadcasts VALUES (7, 0, 'worker 0  other')")

    await until(lambda: heard == [None])


async def test_closing_does_not_wait_for_a_hung_server(server, opened, monkeypatch):
    store = opened(server.fresh_url())
    await asyncio.gather(store.get("k"), store.scan("", limit=1), store.commit([]))
    monkeypatch.setattr(Reconnector.drop, "__defaults__", (3600,))
    server.pause()
    try:
        async with asyncio.timeout(30):
            await store.close()
    finally:
        server.resume()


@pytest.mark.slow
async def test_closing_waits_for_a_durable_commit_that_nobody_awaits(server, opened, monkeypatch):
    monkeypatch.setattr(batches, "ABANDONED_SECONDS", 0.01)
    store = opened(server.fresh_url())
    await store.get("booking")
    server.pause()
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.commit([Put("booking", b"kept")]), 0.05)
        closing = asyncio.create_task(store.close())
        await asyncio.sleep(0.2)
    finally:
        server.resume()
    await closing
    assert await store.get("booking") == [b"kept"]
