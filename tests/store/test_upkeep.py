"""What a call costs, counted in work and not in time, and what is cleared away."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import psutil
import pytest

from adcp_http import AdcpServer, AuthInfo, HttpTransportOptions
from adcp_http.store import Add, Check, Delete, Put, open_store
from tests.support.samples import buy_reply, buy_request
from tests.support.stores import until


@pytest.fixture
def footprint(store_url, request):
    """Counts the records that the back end holds, expired or not, in whichever place has most."""
    namespace = store_url.rpartition("=")[2]

    def count():
        if store_url.startswith("sqlite"):
            with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
                return database.execute("SELECT count(*) FROM records").fetchone()[0]
        if store_url.startswith("redis"):
            with request.getfixturevalue("redis_server").client() as redis:
                sets = [redis.zcard(f"{namespace}:{name}") for name in ("index", "expiry")]
                return max(*sets, len(redis.keys(f"{namespace}:record:*")))
        server = request.getfixturevalue("postgresql_server")
        return int(server.sql(f"SELECT count(*) FROM {namespace}.store_records"))

    return count


async def test_expired_records_are_removed_with_no_further_calls(store_url, footprint, opened):
    store = opened(store_url)
    brief = [Put(f"k{number}", b"", 0.001) for number in range(1200)]
    await store.commit([*brief, Put("k1", b"kept"), Put("k2", b"later", 600)])

    await until(lambda: footprint() == 2)
    assert await store.scan("", limit=9) == [("k1", b"kept"), ("k2", b"later")]


async def test_unlisted_records_expire_and_are_removed_too(store_url, footprint, opened):
    store = opened(store_url)
    await store.commit([Put("was listed", b"old", 0.001), Put("listed", b"old")])
    brief = [Put(f"k{number}", b"", 0.001, listed=False) for number in range(600)]
    await store.commit([*brief, Put("listed", b"", 0.001, listed=False)])
    await store.commit([Put("was listed", b"kept", 600, listed=False)])

    await until(lambda: footprint() == 1)
    assert await store.get("was listed", "listed", "k1") == [b"kept", None, None]


async def test_idempotency_adds_nothing_to_the_sorted_sets_of_redis(redis_url, redis_server):
    server = AdcpServer("seller", "1", store=redis_url)
    server.bind(HttpTransportOptions(history_days=0))

    @server.tool
    async def create_media_buy(request):
        return buy_reply()

    request = buy_request()
    calls = [await server.invoke("create_media_buy", request, AuthInfo("buyer")) for _ in "12"]
    await server.close()

    assert [call.structured_content.get("replayed", False) for call in calls] == [False, True]
    namespace = redis_url.rpartition("=")[2]
    with redis_server.client() as redis:
        assert redis.zrange(f"{namespace}:index", 0, -1) == [b"identity"]
        assert not redis.exists(f"{namespace}:expiry")


@pytest.mark.slow
def test_expired_records_are_removed_with_no_lasting_event_loop(store_url, footprint):
    store = open_store(store_url)
    asyncio.run(store.commit([Put(f"k{number}", b"", 0.001) for number in range(600)]))

    async def swept():
        await asyncio.to_thread(asyncio.run, store.commit([Add("n", 1)]))
        await asyncio.sleep(0.2)
        return footprint() == 1

    asyncio.run(until(swept))


async def test_a_forgotten_store_gives_back_its_threads():
    before = set(threading.enumerate())
    await open_store("memory://").get("k")
    (thread,) = set(threading.enumerate()) - before

    await until(lambda: not thread.is_alive())


async def test_concurrent_sqlite_commits_share_one_synced_statement(opened, monkeypatch):
    statements, connect = [], sqlite3.connect

    class Spy(sqlite3.Connection):
        def execute(self, statement, *parameters):
            if "INSERT" in statement:
                statements.append(super().execute("PRAGMA synchronous").fetchone()[0])
            return super().execute(statement, *parameters)

    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Spy))
    store, normal, full = opened("sqlite:///adcp.db"), 1, 2

    await asyncio.gather(*[store.commit([Add("n", 1)], durable=n == 7) for n in range(16)])
    await store.commit([Add("n", 1)], durable=False)
    await store.commit([Add("n", 1)])

    assert statements[:1] == [full]
    assert statements.count(full) == 2
    assert normal in statements


async def fill(store, count):
    for start in range(0, count, 5000):
        puts = [Put(f"old/{number:07}", bytes(40), 3600) for number in range(start, start + 5000)]
        await store.commit(puts, durable=False)


async def book(store):
    await store.commit([Check("new", None), Put("new", b"1", 60), Delete("old/0000007")])
    assert await store.get("new", "old/0000007") == [b"1", None]
    assert len(await store.scan("old/", after="old/0001000", limit=10)) == 10


@pytest.mark.slow
async def test_a_call_reads_a_few_pages_of_a_million_sqlite_records(sqlite_url, opened):
    store, process = opened(sqlite_url), psutil.Process()
    await fill(store, 1_000_000)
    await store.close()

    before = process.io_counters().read_chars
    await book(opened(sqlite_url))

    assert process.io_counters().read_chars - before < 500_000


async def test_a_call_runs_a_few_redis_commands_however_much_is_stored(
    redis_url, redis_server, opened
):
    store = opened(redis_url)
    await fill(store, 10_000)
    with redis_server.client() as redis:
        before = redis.info()["total_commands_processed"]
        await book(store)
        assert redis.info()["total_commands_processed"] - before < 100


async def test_plans_made_on_an_empty_postgresql_read_a_few_rows_of_a_full_one(
    postgresql_server, opened
):
    url = postgresql_server.fresh_url()
    store = opened(url)
    await store.get("new")
    postgresql_server.sql("VACUUM ANALYZE adcp.store_records", url)
    for _ in range(8):
        await store.commit([Check("new", None), Delete("new"), Put("gone", b"", 0)])
        await asyncio.gather(store.get("new"), store.scan("old/", limit=10))
    await fill(store, 10_000)
    await book(store)
    await store.close()

    others = "datname = current_database() AND pid <> pg_backend_pid()"
    await until(
        lambda: not postgresql_server.sql(f"SELECT 1 FROM pg_stat_activity WHERE {others}", url)
    )
    rows = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE n_tup_ins > 10000"
    await until(lambda: postgresql_server.sql(rows, url))
    assert 10 <= int(postgresql_server.sql(rows, url)) < 1000
