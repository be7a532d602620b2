"""Secrets at rest. Each test looks at the records as they lie in the store."""

import asyncio
import json
import sqlite3
from contextlib import closing, suppress

import asyncpg
import pytest

from adcp_http import AdcpError, AdcpServer, ConfigError, HttpTransportOptions, create_app
from adcp_http.core.options import CoreOptions
from adcp_http.core.storage import Storage
from adcp_http.store import Check, Conflict, Owner, Put, StoreUnavailable, open_store
from adcp_http.store.cipher import encrypted_with, new_key
from adcp_http.store.maintenance import Maintenance
from adcp_http.store.retries import Update, update
from adcp_http.transports.mcp.sdk import _STATE_KEY
from tests.support.a2a import A2a, serving
from tests.support.bookings import Faulty, ask, buy
from tests.support.receiver import Receiver
from tests.support.samples import ACCOUNT, buy_reply, buy_request
from tests.support.stores import until

OLD, NEW = new_key(), new_key()
SECRET = "hush-" + "0123456789" * 4
LOGIN = {"schemes": ["Bearer"], "credentials": SECRET}
HELD = json.dumps({"authentication": LOGIN}).encode()


async def raw_records(url):
    raw = Maintenance(open_store(url))
    try:
        return {key: value async for page in raw.pages() for key, value, _ in page}
    finally:
        await raw.close()


async def exposed(url):
    """The keys of the records in which a secret or a private JWK can be read."""
    records = await raw_records(url)
    return sorted(k for k, value in records.items() if b"hush-" in value or b'"d":' in value)


@pytest.fixture
def worker(opened):
    def open_one(url, *keys, serving=True):
        store = opened(url)
        store.belong_to(Owner("acme", serving=serving, keys=keys))
        return store

    return open_one


def build():
    """It knows nothing of encryption."""
    server = AdcpServer("acme", "1")

    @server.tool
    async def create_media_buy(request, ctx):
        if hook := request.get("reporting_webhook"):
            await ctx.store.put("reports", "due", hook)
        if request.get("po_number") == "raise":
            raise ConnectionError
        if request.get("po_number") == "wait":
            return await ctx.submit("In review")
        return buy_reply()

    @server.tool
    async def sync_governance(request, ctx):
        await ctx.shared.put("governance", "agents", request["accounts"])
        agents = [{"url": "https://governance.example/mcp"}]
        return {"accounts": [{"account": ACCOUNT, "status": "synced", "governance_agents": agents}]}

    return server


async def leave_secrets_everywhere(server, http, receiver):
    """Returns the ids of two open tasks."""
    hook = {"url": receiver.url, "operation_id": "op-1"}
    report = {"url": receiver.url, "authentication": LOGIN, "reporting_frequency": "daily"}
    await buy(server, buy_request(reporting_webhook=report, po_number="raise"))
    await buy(server, buy_request(reporting_webhook=report))
    agents = [{"url": "https://governance.example/mcp", "authentication": LOGIN}]
    accounts = [{"account": ACCOUNT, "governance_agents": agents}]
    key = buy_request()["idempotency_key"]
    reply = await ask(server, "sync_governance", {"idempotency_key": key, "accounts": accounts})
    assert "adcp_error" not in reply, reply
    tasks = []
    for secret in {"authentication": LOGIN}, {"token": SECRET}, {"token": SECRET}:
        request = buy_request(po_number="wait", push_notification_config=hook | secret)
        tasks.append((await buy(server, request))["task_id"])
    await server.tasks.fail(tasks.pop(), AdcpError("POLICY_VIOLATION", "No"))
    await until(server.webhooks.dead_letters)
    a2a = A2a(http)
    for secret in (
        {"token": SECRET},
        {"authentication": {"scheme": "Bearer", "credentials": SECRET}},
    ):
        push = {"url": receiver.url} | secret
        await a2a.post(
            "send", a2a.message("create_media_buy", buy_request(po_number="wait"), hook=push)
        )
    assert (await http.get("/.well-known/jwks.json")).json()["keys"]
    return tasks


async def deliver(server, tasks, receiver):
    receiver.answer = lambda _: 200
    for task in tasks:
        await server.tasks.complete(task, buy_reply())
    [dead] = await server.webhooks.dead_letters()
    await server.webhooks.retry(dead["id"])
    received = await asyncio.to_thread(receiver.wait, 3)
    sent = [each.json.get("token") or each.headers["authorization"] for each in received]
    assert sorted(sent) == [f"Bearer {SECRET}", SECRET, SECRET]
    [unknown] = await server.unsettled.list()
    await server.unsettled.accept(unknown.id, buy_reply())
    assert (await server.store_for("alice").get("reports", "due"))["authentication"] == LOGIN


async def test_no_secret_is_ever_written_in_the_clear(store_url, tmp_path):
    with Receiver(answer=lambda _: 409) as receiver:
        async with serving(server := build(), store_url=store_url, encryption_keys=NEW) as http:
            tasks = await leave_secrets_everywhere(server, http, receiver)
            assert await exposed(store_url) == []
            await deliver(server, tasks, receiver)
            assert await exposed(store_url) == []
    assert not [file for file in tmp_path.glob("store/*") if b"hush-" in file.read_bytes()]


async def test_what_was_stored_before_the_key_is_encrypted_once_a_worker_has_it(sqlite_url):
    with Receiver(answer=lambda _: 409) as receiver:
        async with serving(server := build(), store_url=sqlite_url) as http:
            tasks = await leave_secrets_everywhere(server, http, receiver)
            jwks = (await http.get("/.well-known/jwks.json")).json()
        kinds = {key.partition("/")[0] for key in await exposed(sqlite_url)}
        assert kinds >= {"claim", "doc", "webhooks"}

        async with serving(server := build(), store_url=sqlite_url, encryption_keys=NEW) as http:
            assert (await http.get("/.well-known/jwks.json")).json() == jwks

            async def is_complete():
                return (await server.store.probe()).encryption.complete

            await until(is_complete)
            assert await exposed(sqlite_url) == []
            await deliver(server, tasks, receiver)


async def test_the_key_that_seals_mcp_request_state_is_a_secret_too(sqlite_url, worker):
    await worker(sqlite_url, NEW).commit([Put(_STATE_KEY, bytes(32))])
    assert encrypted_with((await raw_records(sqlite_url))[_STATE_KEY])


async def test_other_records_are_left_as_they_are(sqlite_url):
    async with serving(server := build(), store_url=sqlite_url, encryption_keys=NEW):
        await buy(server, buy_request())
        await buy(server, buy_request(po_number="raise"))
        records = await raw_records(sqlite_url)
    assert {"claim", "reply"} <= {key.partition("/")[0] for key in records}
    assert [key for key, value in records.items() if encrypted_with(value)] == []


async def test_the_key_is_rotated_beside_workers_that_write(store_url, worker):
    await worker(store_url, OLD).commit([Put("doc/a", HELD), Put("reply/a", HELD, 900, False)])
    await worker(store_url, OLD).commit([Put("doc/n", HELD + b" 0")])
    workers, rotated = [worker(store_url, NEW, OLD) for _ in "12"], asyncio.Event()
    await workers[0].get("doc/a")
    await workers[0].commit([Put("doc/b", HELD)])
    assert await worker(store_url, OLD).get("doc/b") == [HELD]  # So workers restart one by one.

    def add_one(stored):
        return Update(None, [Put("doc/n", b"%b %d" % (HELD, int(stored.split()[-1]) + 1))])

    async def count(store):
        done = 0
        while done < 3 or not rotated.is_set():
            await update(store, "doc/n", add_one)
            done += 1
        return done

    counting = asyncio.gather(*map(count, workers))
    done = await Storage(workers[1], [NEW, OLD]).encrypt()
    rotated.set()
    total = sum(await counting)

    await workers[0].commit([Check("doc/a", HELD), Put("doc/c", HELD)])  # Read before it changed.
    keys = "doc/a", "reply/a", "doc/b", "doc/c", "doc/n"
    assert await worker(store_url, NEW).get(*keys) == [*[HELD] * 4, b"%b %d" % (HELD, total)]
    assert {encrypted_with(value) for value in (await raw_records(store_url)).values()} == {
        done.key,
        None,
    }
    raw = Maintenance(workers[0])
    assert (await raw.look_up(["reply/a"]))[0][2] is not None
    await raw.close()
    with pytest.raises(ConfigError, match=f"encrypted with the key {done.key}"):
        await worker(store_url, OLD).get("doc/a")


@pytest.mark.slow
async def test_a_rotation_waits_for_a_commit_that_began_under_the_old_key(postgresql_url, worker):
    """PostgreSQL checks the identity first, and may then wait for a lock."""
    store, other = (
        worker(postgresql_url, NEW, OLD),
        await asyncpg.connect(postgresql_url.split("?")[0]),
    )
    await worker(postgresql_url, OLD).commit([Put("a", b"")])
    lock = "(hashtextextended('late', hashtext($1)))", postgresql_url.rpartition("=")[2]
    await other.execute(f"SELECT pg_advisory_lock{lock[0]}", lock[1])

    async def commit():
        with suppress(StoreUnavailable):  # On a busy machine, it may tire of waiting.
            await worker(postgresql_url, NEW, OLD).commit([Put("late", HELD)])

    async def is_rotating():
        return len((await store.probe()).encryption.keys) == 2 or rotating.done()

    late = asyncio.create_task(commit())
    await until(lambda: other.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    rotating = asyncio.create_task(Storage(store, [NEW, OLD]).encrypt())
    await until(is_rotating)
    await asyncio.wait([rotating], timeout=0.3)
    await other.close()
    await asyncio.gather(late, rotating)
    assert await worker(postgresql_url, NEW).get("late") in ([HELD], [None])


async def test_checks_compare_what_a_value_says(sqlite_url, worker):
    first, second = worker(sqlite_url, NEW), worker(sqlite_url, NEW)
    lookalike = (await first.commit([Put("a", HELD)]), await raw_records(sqlite_url))[1]["a"]
    await second.commit([Check("a", HELD), Put("a", HELD), Put("b", lookalike)])
    await first.commit([Check("a", HELD), Check("b", lookalike), Put("a", HELD + b" ")])
    for stale in Check("a", HELD), Check("a", None), Check("absent", HELD):
        with pytest.raises(Conflict) as conflict:
            await second.commit([stale, Put("a", b"lost")])
        assert conflict.value.key == stale.key
    assert await second.scan("", limit=2) == [("a", HELD + b" "), ("b", lookalike)]


@pytest.mark.parametrize(
    ("keys", "said"), [("", "is not set"), (OLD, "has only")], ids=["none", "wrong"]
)
async def test_a_missing_or_wrong_key_stops_the_start_and_loses_nothing(
    keys, said, sqlite_url, worker
):
    await worker(sqlite_url, NEW).commit([Put("webhooks/keys", b"kept")])
    before = await raw_records(sqlite_url)
    options = HttpTransportOptions(store_url=sqlite_url, encryption_keys=keys, auth="none")
    with pytest.raises(ConfigError, match=f"MCP_ENCRYPTION_KEYS {said}") as refusal:
        async with create_app(build(), options).lifespan():
            pass
    assert OLD not in str(refusal.value)
    with pytest.raises(ConfigError):
        await worker(sqlite_url, *keys.split()).commit([Put("webhooks/keys", b"new")])
    assert await raw_records(sqlite_url) == before


async def test_a_command_with_a_key_locks_no_worker_out_but_a_worker_does(sqlite_url, worker):
    keyless = worker(sqlite_url)
    await keyless.commit([Put("a", HELD)])
    await worker(sqlite_url, NEW, serving=False).commit([Check("a", HELD), Put("b", HELD)])
    assert await keyless.get("b") == [HELD]
    await worker(sqlite_url, NEW).probe()
    with pytest.raises(ConfigError, match="MCP_ENCRYPTION_KEYS is not set"):
        await keyless.commit([Put("c", HELD)])


async def test_a_store_moves_without_its_key_and_still_needs_it(
    sqlite_url, worker, opened, tmp_path
):
    await worker(sqlite_url, NEW).commit([Put("a", HELD)])
    await Storage(opened(sqlite_url)).copy(moved := f"sqlite:///{tmp_path}/moved.db")
    assert await exposed(moved) == []
    assert await worker(moved, NEW).get("a") == [HELD]
    with pytest.raises(ConfigError, match="MCP_ENCRYPTION_KEYS is not set"):
        await worker(moved).get("a")


async def test_a_damaged_secret_is_an_error_and_not_an_absence(sqlite_url, worker):
    await (store := worker(sqlite_url, NEW)).commit([Put("a", HELD)])
    with closing(sqlite3.connect(store.file)) as database, database:
        database.execute("UPDATE records SET value = substr(value, 1, 99) WHERE key = 'a'")
    with pytest.raises(StoreUnavailable, match="record a is damaged"):
        await store.get("a")


@pytest.mark.parametrize("key", ["hunter2", NEW[:-4], f"{NEW},hunter2", "é" * 44], ids=range(4))
def test_what_is_no_key_is_refused_and_not_shown(key):
    with pytest.raises(ConfigError, match="store new-key") as refusal:
        CoreOptions(encryption_keys=key)
    assert "hunter2" not in str(refusal.value) and NEW[:20] not in str(refusal.value)


def test_a_store_of_the_users_own_does_not_ignore_the_key(sqlite_url):
    with pytest.raises(ConfigError, match="cannot encrypt"):
        AdcpServer("acme", "1", store=Faulty(sqlite_url)).bind(CoreOptions(encryption_keys=NEW))
