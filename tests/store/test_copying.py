"""Moving and backing up a store, between every kind."""

import asyncio
import sqlite3
import uuid
from contextlib import closing

import pytest

from adcp_http import AdcpServer, ConfigError, StoreUnavailable
from adcp_http.core.options import CoreOptions
from adcp_http.core.storage import Storage
from adcp_http.store import Add, Delete, Owner, Put, copying, scan_all
from adcp_http.store.backends.base import PAGE_BYTES, PAGE_RECORDS
from adcp_http.store.maintenance import Maintenance
from tests.support.bookings import Gate, book, bookings, buy, code
from tests.support.samples import buy_request
from tests.support.services import RedisServer
from tests.support.stores import until

KINDS = ["sqlite", "redis", "postgresql"]
RING = list(zip(KINDS, [*KINDS[1:], KINDS[0]], strict=True))
RECORDS = [
    Put("doc/a", b"\0\xff'binary\0"),
    Put("idx/empty", b""),
    Put("reply/a", b"unlisted", ttl=5000, listed=False),
    Put("spent/a", b"", ttl=90_000, listed=False),
    Put("odd/*[?]\\ '\"%", b"name"),
]


@pytest.fixture
def new_url(request, tmp_path):
    def make(kind="sqlite"):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/o'{uuid.uuid4().hex}.db"
        return f"{request.getfixturevalue(f'{kind}_server').url}?namespace=n{uuid.uuid4().hex}"

    return make


@pytest.fixture
def worker(opened):
    """A store as an agent's worker opens it."""

    def open_one(url, name="acme"):
        store = opened(url)
        store.belong_to(Owner(name, serving=True))
        return store

    return open_one


@pytest.fixture
async def source(new_url, worker):
    store = worker(new_url())
    await store.commit(RECORDS)
    return store


@pytest.fixture
async def agent():
    servers = []

    def make(url, gate=None):
        servers.append(server := AdcpServer("acme", "1", store=url))
        server.bind(CoreOptions(in_flight_wait_seconds=0))

        @server.tool
        async def create_media_buy(request, ctx):
            if gate and request.get("po_number") == "slow":
                await gate.wait()
            return await book(request, ctx)

        return server

    yield make
    for server in servers:
        await server.close()


async def lives(store, *keys):
    raw = Maintenance(store)
    found = await raw.run(lambda connection: connection.look_up(list(keys)))
    await raw.close()
    return {key: ttl for key, _, ttl in found}


class Killed(BaseException):
    pass


def dying_at(stage, monkeypatch):
    """As after SIGKILL, nothing is tidied up."""

    async def nothing(self):
        pass

    def progress(now, done, total):
        if now == stage and done:
            raise Killed

    monkeypatch.setattr(copying.Copier, "_call_off", nothing)
    return progress


@pytest.mark.parametrize(("start", "end"), RING)
async def test_every_record_moves_with_its_expiry(start, end, new_url, worker):
    old, new = worker(new_url(start)), worker(url := new_url(end))
    await old.commit([*RECORDS, Add("count", 7, ttl=900), Put("gone", b"", ttl=-1)])
    identity = await old.probe()

    copy = await Storage(old).copy(url)

    assert (copy.backup, copy.cut_short, copy.target) == (False, False, str(new))
    assert await new.get(*(put.key for put in RECORDS)) == [put.value for put in RECORDS]
    assert await new.scan("idx/", limit=9) == [("idx/empty", b"")]
    assert await new.commit([Add("count", 1)]) == [8]
    left = await lives(new, "doc/a", "reply/a", "spent/a", "count", "gone")
    assert left == pytest.approx(
        {"doc/a": None, "reply/a": 5000, "spent/a": 90_000, "count": 900}, abs=200
    )
    assert await new.probe() == identity  # So MCP_STORE_ID still holds.
    assert len([each async for each in scan_all(new, "actions/all/")]) == 1
    uses = old.commit([Put("late", b"")]), old.get("doc/a"), old.scan("doc/", limit=1)
    for use in *uses, worker(str(old)).probe():
        with pytest.raises(ConfigError, match="moved to") as refusal:
            await use
        assert str(new) in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "end"), RING)
async def test_many_records_and_large_ones_move_in_pages(start, end, new_url, worker):
    old, new = worker(new_url(start)), worker(url := new_url(end))
    records = {f"doc/{n}": b"%d" % n for n in range(2 * PAGE_RECORDS + 1)}
    records |= {f"doc/{n}": b"%d" % n * (PAGE_BYTES // 2 + 1) for n in range(5)}
    await old.commit([Put(*record) for record in records.items()])
    seen = []

    await Storage(old).copy(url, progress=lambda *state: seen.append(state))

    assert {key: value async for key, value in scan_all(new, "doc/")} == records
    assert len(seen) > 6 and seen[-1][0] == "checking" and seen[-1][1] >= len(records)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_backup_is_of_one_instant_while_the_source_is_written_to(
    kind, new_url, worker, monkeypatch
):
    live, url = worker(new_url(kind)), new_url()
    await live.commit([*RECORDS, Add("count", 1)])
    changes = [Put("doc/a", b"later"), Delete("reply/a"), Put("doc/b", b""), Add("count", 1)]
    pages = Maintenance.pages

    async def after_a_commit(self):
        if self.name == str(live) and await live.scan("actions/", limit=1):
            await live.commit(changes)
        async for page in pages(self):
            yield page

    monkeypatch.setattr(Maintenance, "pages", after_a_commit)
    assert (await Storage(live).copy(url, backup=True)).backup

    assert await live.get("doc/a", "reply/a") == [b"later", None]
    backup = worker(url)
    with pytest.raises(ConfigError, match=r"a backup of .* store reopen"):
        await backup.probe()
    with pytest.raises(ValueError, match="would book it again"):
        await Storage(backup).reopen()
    assert await Storage(backup).reopen(accept_loss=True) == "backup"
    assert await backup.get("doc/a", "reply/a", "doc/b", "count") == [
        RECORDS[0].value, b"unlisted", None, b"1",
    ]  # fmt: skip
    assert await lives(backup, "reply/a") == pytest.approx({"reply/a": 5000}, abs=200)
    await backup.commit([Put("doc/c", b"")])


async def test_the_copy_of_a_backup_is_a_backup(source, new_url, worker):
    first, second = new_url(), new_url()
    await Storage(source).copy(first, backup=True)
    assert (await Storage(worker(first)).copy(second)).backup
    for url in first, second:
        with pytest.raises(ConfigError, match="a backup of"):
            await worker(url).probe()


@pytest.mark.parametrize("stage", ["copying", "checking"])
async def test_an_interrupted_move_serves_nothing_and_can_be_run_again(
    stage, source, new_url, worker, monkeypatch
):
    target = worker(url := new_url())
    with pytest.raises(Killed):
        await Storage(source).copy(url, progress=dying_at(stage, monkeypatch))
    with pytest.raises(ConfigError, match=r"moving to .* run it again"):
        await source.commit([Put("late", b"")])
    for use in target.get("doc/a"), Storage(target).reopen(accept_loss=True):
        with pytest.raises(ConfigError, match="unfinished copy"):
            await use

    await Storage(source).copy(url)
    await target.commit([Put("doc/a", b"since")])

    assert (await Storage(source).copy(url)).records == 0
    assert await target.get("doc/a", "reply/a") == [b"since", b"unlisted"]


async def test_a_move_that_is_cancelled_puts_the_source_back(source, new_url):
    def progress(stage, done, total):
        if done:
            moving.cancel()

    moving = asyncio.create_task(Storage(source).copy(new_url(), progress=progress))
    await asyncio.wait([moving])
    assert moving.cancelled()
    await source.commit([Put("doc/b", b"still in service")])


async def test_a_move_that_was_called_off_leaves_nothing_stale_in_the_next(
    source, new_url, worker, monkeypatch
):
    url = new_url()
    with pytest.raises(Killed):
        await Storage(source).copy(url, progress=dying_at("checking", monkeypatch))
    assert await Storage(source).reopen() == "moving"
    await source.commit([Delete("doc/a")])
    await Storage(source).copy(url)
    assert await worker(url).get("doc/a", "reply/a") == [None, b"unlisted"]


async def test_a_move_cut_off_at_its_last_step_is_finished(source, new_url, worker, monkeypatch):
    url, set_identity = new_url(), Maintenance.set_identity

    async def dying(self, identity):
        if identity.mark is None:
            raise Killed
        await set_identity(self, identity)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Maintenance, "set_identity", dying)
        await Storage(source).copy(url)
    other = worker(new_url())
    await other.commit(RECORDS)
    with pytest.raises(ValueError, match="already holds data"):
        await Storage(other).copy(url)
    await Storage(source).copy(url)
    assert await worker(url).get("reply/a") == [b"unlisted"]


@pytest.mark.parametrize("damage", ["value = x'00'", "expires = NULL", "key = 'lost'"])
async def test_a_copy_that_differs_is_never_used(damage, source, new_url, worker):
    target = worker(url := new_url())

    def progress(stage, done, total):
        if (stage, done) == ("checking", 0):
            with closing(sqlite3.connect(target.file)) as database, database:
                database.execute(f"UPDATE records SET {damage} WHERE key = 'spent/a'")

    with pytest.raises(StoreUnavailable, match="record spent/a is not as in"):
        await Storage(source).copy(url, progress=progress)
    await source.commit([Put("doc/b", b"still in service")])
    with pytest.raises(ConfigError, match="unfinished copy"):
        await target.probe()


async def test_what_holds_data_is_not_overwritten(source, new_url, worker, opened):
    others, nameless, backup = worker(new_url(), "other"), opened(new_url()), new_url()
    for store in others, nameless:
        await store.commit([Put("doc/a", b"theirs")])
    await Storage(source).copy(backup, backup=True)
    for url in str(others), str(nameless), backup, str(source):
        with pytest.raises(ValueError, match="already holds data"):
            await Storage(source).copy(url)
    assert await others.get("doc/a") == await nameless.get("doc/a") == [b"theirs"]

    await worker(only_tried := new_url()).probe()
    await Storage(source).copy(only_tried)
    with pytest.raises(ValueError, match="copy that store instead"):
        await Storage(source).copy(new_url())
    with pytest.raises(ValueError, match="would book it again"):
        await Storage(source).reopen()


async def test_a_source_that_is_missing_or_empty_is_refused(new_url, worker):
    missing, target = worker(new_url()), worker(new_url())
    with pytest.raises(ValueError, match="There is no store at"):
        await Storage(missing).copy(str(target))
    await missing.probe()
    with pytest.raises(ValueError, match="is empty"):
        await Storage(missing).copy(str(target))
    with pytest.raises(ValueError, match="not a SQLite file"):
        await Storage(missing).copy("memory://")
    assert not target.file.exists()


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
async def test_a_writer_that_checks_no_identity_is_fenced(kind, new_url, opened):
    old = opened(new_url(kind))
    await old.commit(RECORDS)
    await Storage(old).copy(new_url())
    for write in Put("new", b""), Put("doc/a", b""), Delete("doc/a"), Add("count", 1):
        with pytest.raises(StoreUnavailable, match="moved to sqlite:"):
            await old.commit([write])
    await Storage(old).reopen(accept_loss=True)
    await old.commit([Delete("doc/a")])


async def test_redis_waits_for_the_first_releases_workers_to_go(new_url, worker, redis_server):
    store = worker(url := new_url("redis"))
    await store.commit(RECORDS)
    await store.listen("webhooks", lambda _: None)
    namespace = url.rpartition("=")[2]
    with redis_server.client() as redis:
        with redis.pubsub() as old_worker:
            old_worker.subscribe(f"{namespace}:broadcasts:0")
            old_worker.get_message(timeout=60)
            for backup in True, False:
                with pytest.raises(ConfigError, match=r"older adcp-http .*\(1 connected\)"):
                    await Storage(store).copy(new_url(), backup=backup)
            await store.commit([Put("doc/b", b"still in service")])
            assert redis.get(f"{namespace}:format") == b"1"
        await until(lambda: redis.pubsub_numsub(f"{namespace}:broadcasts:0")[0][1] == 1)
        await Storage(store).copy(new_url())
        assert int(redis.get(f"{namespace}:format")) > 1  # So none can connect again.


@pytest.mark.slow
async def test_on_redis_a_worker_without_the_rights_fails_the_backup_and_not_its_commit(
    new_url, worker, opened, monkeypatch
):
    with RedisServer() as server:
        with server.client() as redis:
            redis.execute_command("ACL SETUSER w on >pw ~adcp:* &adcp:* +@all -hsetnx")
        live = worker(server.url.replace("//", "//w:pw@"))
        await live.commit(RECORDS)

        async def write(self, page):
            await live.commit([Put("doc/a", b"later")])

        monkeypatch.setattr(copying.Copier, "_write", write)
        with pytest.raises(ConfigError, match=r"\+hsetnx"):
            await Storage(opened(server.url)).copy(new_url(), backup=True)
        assert await live.get("doc/a") == [b"later"]


async def test_a_running_booking_ends_first_and_no_new_one_begins(agent, new_url):
    old, url = agent(new_url(), gate := Gate()), new_url()
    slow, late, waiting = buy_request(po_number="slow"), buy_request(), asyncio.Event()
    running = await gate.behind(buy(old, slow))
    moving = asyncio.create_task(old.storage.copy(url, progress=lambda *_: waiting.set()))
    await waiting.wait()

    assert await bookings(old) == []
    assert code(await buy(old, late)) == "SERVICE_UNAVAILABLE"
    gate.opened.set()
    booked = await running
    assert not (await moving).cut_short

    new = agent(url)
    assert code(await buy(old, late)) == "SERVICE_UNAVAILABLE"
    assert await buy(new, slow) == booked | {"replayed": True}
    assert code(await buy(new, late)) is None
    assert len(await bookings(new)) == 2 and await new.unsettled.list() == []


async def test_a_booking_that_outlasts_the_wait_is_not_run_again(agent, new_url):
    old, url = agent(new_url(), gate := Gate()), new_url()
    running = await gate.behind(buy(old, slow := buy_request(po_number="slow")))

    assert (await old.storage.copy(url, wait_seconds=0)).cut_short

    new = agent(url)
    assert len(await new.store.scan("claim/", limit=9)) == 1
    assert code(await buy(new, slow)) == "IDEMPOTENCY_IN_FLIGHT" and await bookings(new) == []
    await old.storage.reopen(accept_loss=True)
    gate.opened.set()
    await running
