"""What happens between a worker and its server: fail-overs, firewalls and poolers."""

import asyncio
import socket

import pytest

from adcp_http.settings import ConfigError
from adcp_http.store import Add, Notify, Put, StoreUnavailable, connections
from tests.support.bookings import book, bookings, buy, servers_at
from tests.support.relay import Relay
from tests.support.samples import buy_request
from tests.support.services import PgBouncer, PostgresServer, PostgresStandby, RedisServer
from tests.support.stores import until


@pytest.fixture(params=["redis", "postgresql"])
async def relayed(request):
    """A relay, and the URL of a new store behind it."""
    async with Relay(request.getfixturevalue(f"{request.param}_server")) as relay:
        yield relay, relay.instead_of(request.getfixturevalue(f"{request.param}_url"))


@pytest.fixture
def tested_each_time(monkeypatch):
    """As after a quiet spell."""
    monkeypatch.setattr(connections, "TRUST_SECONDS", 0, raising=False)


@pytest.fixture
def never_tested(monkeypatch):
    """As in a busy spell."""
    monkeypatch.setattr(connections, "TRUST_SECONDS", 3600, raising=False)


@pytest.fixture(params=["redis", "postgresql"])
async def replicated(request):
    """A URL, and a fail-over after which the old primary stays up, read-only and cut off."""
    is_redis = request.param == "redis"
    with (
        RedisServer(repl_diskless_sync_delay=0) if is_redis else PostgresServer() as old,
        RedisServer(replicaof=f"127.0.0.1 {old.port}") if is_redis else PostgresStandby(old) as new,
        socket.socket() as nobody,
    ):
        nobody.bind(("127.0.0.1", 0))

        async def fail_over_redis():
            with old.client() as before, new.client() as after:
                before.set("caught up", 1)
                await until(lambda: after.get("caught up"))
                after.replicaof("NO", "ONE")
                before.replicaof(*nobody.getsockname())
            relay.server = new

        async def fail_over_postgresql():
            old.sql("CREATE TABLE caught_up ()")
            await until(lambda: new.sql("SELECT to_regclass('caught_up')"))
            new.sql("SELECT pg_promote()")
            old.sql("ALTER SYSTEM SET default_transaction_read_only = on")
            old.sql("SELECT pg_reload_conf()")
            await until(lambda: old.sql("SHOW transaction_read_only") == "on")
            relay.server = new

        async with Relay(old) as relay:
            fail_over = fail_over_redis if is_redis else fail_over_postgresql
            yield relay.instead_of(old.url), fail_over


@pytest.mark.slow
async def test_reads_and_listeners_follow_the_writes_to_a_new_primary(
    replicated, opened, never_tested
):
    (url, fail_over), heard = replicated, []
    async with servers_at(url) as server_with:
        server, request = server_with(book), buy_request()
        first = await buy(server, buy_request())
        await bookings(server)
        await server.store.listen("c", heard.append)

        await fail_over()

        second = await buy(server, request)
        assert await buy(server, request) == second | {"replayed": True}
        assert set(await bookings(server)) == {first["media_buy_id"], second["media_buy_id"]}
        await until(lambda: None in heard)
        await opened(url).commit([Notify("c", "from another worker")])
        await until(lambda: "from another worker" in heard)


@pytest.mark.slow
async def test_a_worker_that_only_reads_leaves_the_old_primary(
    replicated, opened, tested_each_time
):
    url, fail_over = replicated
    reader = opened(url)
    await opened(url).commit([Put("k", b"old")])
    assert (await reader.get("k"), await reader.scan("k", limit=1)) == ([b"old"], [("k", b"old")])

    await fail_over()
    await opened(url).commit([Put("k", b"new")])

    assert (await reader.get("k"), await reader.scan("k", limit=1)) == ([b"new"], [("k", b"new")])


@pytest.mark.slow
async def test_of_several_hosts_the_primary_is_used(opened):
    with PostgresServer() as primary, PostgresStandby(primary) as standby, socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        mute.listen()
        ports = standby.port, primary.port
        urls = [
            "postgresql://adcp@127.0.0.1:{},127.0.0.1:{}/postgres".format(*ports),
            "postgresql://adcp@/postgres?host=127.0.0.1,127.0.0.1&port={},{}".format(*ports),
            primary.url.replace("@", f"@127.0.0.1:{mute.getsockname()[1]},"),
        ]
        assert [await opened(url).commit([Add("n", 1)]) for url in urls] == [[1], [2], [3]]

        primary.stop()
        with pytest.raises(StoreUnavailable) as raised:
            await opened(urls[0]).get("n")
        assert not isinstance(raised.value, ConfigError)


async def test_a_read_on_a_forgotten_connection_is_made_again(
    relayed, opened, never_tested, caplog, monkeypatch
):
    monkeypatch.setattr("adcp_http.store.batches.SWEEP_PAUSE", 600)  # A sweep is a commit.
    relay, url = relayed
    store = opened(url)
    await store.commit([Put("k", b"1")])
    for _ in range(2):
        assert (await store.get("k"), await store.scan("k", limit=1)) == ([b"1"], [("k", b"1")])
        relay.forget()

    assert "Cannot use the store" not in caplog.text


@pytest.mark.parametrize("silent", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_commit_is_not_sent_on_a_forgotten_connection(
    relayed, silent, opened, tested_each_time
):
    relay, url = relayed
    store, relay.silent = opened(url), silent
    await store.commit([Add("n", 1)])
    relay.forget()

    assert await store.commit([Add("n", 1)]) == [2]


async def test_a_commit_whose_reply_is_lost_is_not_sent_again(relayed, opened, never_tested):
    relay, url = relayed
    store = opened(url)
    await store.commit([Add("n", 1)])
    relay.lose_next_replies()

    with pytest.raises(StoreUnavailable):
        await store.commit([Add("n", 1)])
    assert await store.commit([Add("n", 0)]) == [2]


CHANGED_SETTINGS = """
SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
AND name <> 'application_name' UNION ALL SELECT name FROM pg_prepared_statements
"""


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "transaction", "server_round_robin": 1, "default_pool_size": 2},
        {"pool_mode": "statement"},
    ],
    ids=str,
)
@pytest.mark.slow
async def test_a_pooler_that_shares_sessions_is_refused_and_left_clean(
    settings, postgresql_server, opened
):
    with PgBouncer(postgresql_server, **settings) as pooler:
        for workers in 1, 3:
            reads = [opened(pooler.url).get("k") for _ in range(workers)]
            for error in await asyncio.gather(*reads, return_exceptions=True):
                assert isinstance(error, ConfigError)
                assert "transaction pooling" in str(error) and "pool_mode=session" in str(error)

        assert [pooler.sql(CHANGED_SETTINGS) for _ in range(3)] == [""] * 3


@pytest.mark.parametrize("size", [20, pytest.param(3, marks=pytest.mark.slow)])
async def test_a_pooler_in_session_mode_serves_bookings(size, postgresql_server, postgresql_url):
    with PgBouncer(postgresql_server, pool_mode="session", default_pool_size=size) as pooler:
        url = postgresql_url.replace(postgresql_server.url, pooler.url)
        async with servers_at(url) as server_with:
            server = server_with(book)
            await asyncio.gather(*[buy(server, buy_request()) for _ in range(20)])
            assert len(await bookings(server)) == 20

        assert pooler.sql(CHANGED_SETTINGS) == ""
