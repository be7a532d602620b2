"""An agent whose store is lost, is another agent's, turns unsafe or takes no more writes."""

import asyncio
import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from adcp_http import AdcpServer, AuthInfo, HttpTransportOptions, StoreUnavailable, create_app
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.settings import ConfigError
from adcp_http.store import Put, open_store
from tests.support.bookings import code
from tests.support.operating import Served, adcp_http, run_here
from tests.support.rpc import Rpc
from tests.support.samples import buy_reply, buy_request
from tests.support.services import PostgresServer, RedisServer
from tests.support.stores import until
from tests.support.worker import environment, free_port
from tests.test_aws import Instance

TOKEN = "token-of-acme"
FILE = Path(".adcp/store.db")
SQLITE = f"sqlite:///{FILE}"
MODULE = """
from tests.operations.test_store_identity import server_named
video, audio = server_named("acme-video"), server_named("acme-audio")
"""


def server_named(name, *, rerunnable=False, store=None):
    server = AdcpServer(name, "1", store=store)
    server.runs = 0

    @server.tool(rerunnable=rerunnable)
    async def create_media_buy(request, ctx):
        server.runs += 1
        reply = buy_reply()
        await ctx.store.put("buys", reply["media_buy_id"], reply)
        return reply

    return server


class Agent:
    def __init__(self, server, rpc):
        self.server, self.rpc = server, rpc
        self.request = buy_request()

    async def buy(self, request=None):
        return await self.rpc.call("create_media_buy", request or self.request)

    async def book(self):
        self.booked = (await self.buy())["media_buy_id"]

    async def ready(self):
        return (await self.rpc.http.get("http://localhost/ready")).status_code

    async def becomes(self, status):
        async def has_it():
            return await self.ready() == status

        async with asyncio.timeout(20):
            await until(has_it)

    async def refuses(self):
        runs = self.server.runs
        for request in [self.request] * 4 + [buy_request()]:
            assert code(await self.buy(request)) == "SERVICE_UNAVAILABLE"
        assert self.server.runs == runs
        assert await self.ready() == 503

    async def resumes(self):
        await self.becomes(200)
        assert (await self.buy())["media_buy_id"] == self.booked
        assert "media_buy_id" in await self.buy(buy_request())


@asynccontextmanager
async def running(url=SQLITE, name="acme-video", *, rerunnable=False, mounted=False, **options):
    server = server_named(name, rerunnable=rerunnable)
    options = HttpTransportOptions(store_url=url, auth_tokens={"acme": TOKEN}, **options)
    app = create_app(server, options)
    try:
        async with Rpc(app=app, token=TOKEN) as rpc:
            if mounted:
                yield Agent(server, rpc)
            else:
                async with app.router.lifespan_context(app):
                    yield Agent(server, rpc)
    finally:
        await app.close()


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def postgresql():
    with PostgresServer() as server:
        yield server


def copy_sqlite(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def replace_by_an_empty_file():
    Path("empty").touch()
    Path("empty").replace(FILE)


SQLITE_LOSSES = {
    "folder deleted": (lambda: shutil.rmtree(".adcp"), "deleted, moved or replaced"),
    "file deleted": (FILE.unlink, "deleted, moved or replaced"),
    "another file": (replace_by_an_empty_file, "deleted, moved or replaced"),
    "older copy moved in": (lambda: Path("old.db").replace(FILE), "deleted, moved or replaced"),
    "older copy restored": (lambda: copy_sqlite("old.db", FILE), "as an older copy would"),
    "log deleted": (Path(f"{FILE}-wal").unlink, "-wal or -shm file"),
}


@pytest.mark.parametrize("loss", SQLITE_LOSSES)
async def test_a_lost_sqlite_store_takes_no_booking(loss, caplog):
    lose, sign = SQLITE_LOSSES[loss]
    async with running(lease_seconds=0.1) as agent:
        await agent.buy(buy_request())
        copy_sqlite(FILE, "old.db")
        await agent.book()
        lose()

        if loss == "log deleted":  # The worker can still read it, so it replays until it knows.
            assert code(await agent.buy(buy_request())) == "SERVICE_UNAVAILABLE"
            agent.request = buy_request()
        await agent.refuses()
    assert sign in caplog.text


async def test_stopping_saves_what_a_deleted_log_held():
    async with running(lease_seconds=0.1) as agent:
        await agent.book()
        Path(f"{FILE}-wal").unlink()
        assert await agent.ready() == 503
    async with running() as restarted:
        assert (await restarted.buy(agent.request))["media_buy_id"] == agent.booked


async def test_service_resumes_when_a_moved_store_is_put_back():
    async with running(rerunnable=True) as agent:
        await agent.book()
        Path(".adcp").rename("moved")
        await agent.refuses()
        Path("moved").rename(".adcp")
        await agent.resumes()


@pytest.mark.parametrize("rerunnable", [False, True])
@pytest.mark.parametrize("loss", ["FLUSHALL", "FLUSHDB", "restart"])
async def test_an_emptied_redis_takes_no_booking(redis, loss, rerunnable, caplog):
    async with running(redis.fresh_url(), rerunnable=rerunnable, lease_seconds=0.1) as agent:
        await agent.book()
        if loss == "restart":
            redis.kill()
            shutil.rmtree(redis.folder / "appendonlydir")
            redis.start()
        else:
            with redis.client() as client:
                client.execute_command(loss)
        await agent.refuses()
    assert "has been emptied" in caplog.text and "restart the whole agent" in caplog.text


async def test_a_redis_that_went_back_in_time_takes_no_booking(redis, tmp_path):
    files = redis.folder / "appendonlydir"
    async with running(redis.fresh_url(), lease_seconds=0.1) as agent:
        await agent.buy(buy_request())
        shutil.copytree(files, tmp_path / "backup")
        await agent.book()
        redis.kill()
        shutil.copytree(tmp_path / "backup", files, dirs_exist_ok=True)
        redis.start()
        await agent.refuses()


@pytest.mark.parametrize(
    "loss",
    [
        "TRUNCATE adcp.store_records",
        "DELETE FROM adcp.store_records",
        "DROP TABLE adcp.store_records",
        "DROP SCHEMA adcp CASCADE",
        "TRUNCATE adcp.store_records; INSERT INTO adcp.store_records TABLE backup",
        "database",
    ],
)
@pytest.mark.slow
async def test_a_lost_postgresql_store_takes_no_booking(postgresql, loss, caplog):
    sql = partial(asyncio.to_thread, postgresql.sql)  # It may wait for a lock of the agent's.
    async with running(url := postgresql.fresh_url(), lease_seconds=0.1) as agent:
        await agent.buy(buy_request())
        await sql("CREATE TABLE backup AS TABLE adcp.store_records", url)
        await agent.book()
        if loss == "database":
            await sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
            await sql(f"CREATE DATABASE {url.rpartition('/')[2]}")
        else:
            await sql(loss, url)
        await agent.refuses()
    assert "restart the whole agent" in caplog.text


async def test_a_store_that_a_new_worker_made_in_its_place_is_not_taken_for_it(redis):
    async with running(url := redis.fresh_url(), lease_seconds=0.1) as agent, running(url) as idle:
        await agent.book()
        with redis.client() as client:
            client.flushall()
        async with running(url) as newcomer:
            await newcomer.book()
            await agent.refuses()
            assert await idle.ready() == 503


async def test_a_script_neither_writes_to_a_lost_store_nor_finds_it_empty(redis):
    server = server_named("acme-video", store=redis.fresh_url())
    buys = server.store_for("acme")
    await buys.put("buys", "1", {})
    with redis.client() as client:
        client.flushall()
    for work in buys.put("buys", "2", {}), buys.get("buys", "1"), server.unsettled.list():
        with pytest.raises(StoreUnavailable, match="has been emptied"):
            await work
    await server.close()


@pytest.fixture
def module(store_url, monkeypatch):
    """The name of a module that has both agents, for commands that run in this process."""
    monkeypatch.setenv("MCP_STORE_URL", store_url)
    monkeypatch.setenv("MCP_AUTH_TOKENS", f"acme:{TOKEN}")
    Path("two_agents.py").write_text(MODULE)
    yield "two_agents"
    sys.modules.pop("two_agents", None)


def test_a_pinned_identity_refuses_any_other_store(store_url, module, capsys):
    _, first, _ = run_here(capsys, "check", f"{module}:video")
    assert "It is new and empty" in first
    (store_id,) = re.findall(r"MCP_STORE_ID=(\w+)", first)

    async def start(url):
        async with running(url, store_id=store_id) as agent:
            await agent.book()

    asyncio.run(start(store_url))
    other = f"{store_url}x" if "?" in store_url else f"{store_url}?namespace=other"
    with pytest.raises(ConfigError, match=f"must be store {store_id}"):
        asyncio.run(start(other))
    assert not list(Path().glob("store/*other*"))


async def test_another_agents_store_is_refused_at_start(store_url):
    async with running(store_url) as video:
        await video.book()
    with pytest.raises(ConfigError) as raised:
        async with running(store_url, "acme-audio"):
            pass
    for words in "'acme-video'", "adcp-http store adopt", "?namespace=", "starts empty":
        assert words in str(raised.value)


async def test_another_agent_with_no_lifespan_neither_replays_nor_reads(store_url):
    script = server_named("acme-video", store=store_url)
    await script.invoke("create_media_buy", request := buy_request(), AuthInfo("acme"))
    await script.close()

    async with running(store_url, "acme-audio", mounted=True, lease_seconds=0.1) as audio:
        audio.request = request
        await audio.refuses()
        with pytest.raises(ConfigError, match="acme-video"):
            [buy async for buy in audio.server.store_for("acme").each("buys")]


async def test_of_two_agents_on_an_empty_store_the_first_to_book_keeps_it(store_url):
    async with (
        running(store_url) as video,
        running(store_url, "acme-audio", lease_seconds=0.1) as audio,
    ):
        await video.book()
        audio.request = video.request
        await audio.refuses()
        await video.resumes()


async def test_a_store_with_data_and_no_name_goes_to_the_first_worker(store_url):
    unnamed = open_store(store_url)
    await unnamed.commit([Put("from before", b"")])
    await unnamed.close()
    command = server_named("acme-audio", store=store_url)
    await command.shared.put("notes", "1", {})
    await command.close()

    async with running(store_url) as video:
        assert await video.server.shared.get("notes", "1") == {}
    with pytest.raises(ConfigError, match="acme-video"):
        async with running(store_url, "acme-audio"):
            pass


async def test_sqlite_namespaces_share_nothing():
    async with running() as video, running(f"{SQLITE}?namespace=audio", "acme-audio") as audio:
        await video.book()
        assert (await audio.buy(video.request))["media_buy_id"] != video.booked
    assert Path(".adcp/store.audio.db").exists()


@pytest.mark.parametrize("has_own_store", [False, True])
def test_naming_the_server_says_if_its_modules_app_has_another_store(capsys, caplog, has_own_store):
    url, name = "sqlite:///own.db" if has_own_store else SQLITE, f"with_app_{has_own_store}"
    Path(f"{name}.py").write_text(
        f"{MODULE}from adcp_http import HttpTransportOptions, create_app\n"
        f"app = create_app(video, HttpTransportOptions(store_url={url!r}))\n"
    )
    status, _, errors = run_here(capsys, "check", f"{name}:video")
    assert status == 0
    assert (f"name {name}:app instead" in errors + caplog.text) == has_own_store


def test_only_adopting_gives_a_store_to_a_renamed_agent(store_url, module, capsys):
    async def book(name):
        async with running(store_url, name) as agent:
            return (await agent.buy(request))["media_buy_id"]

    request, audio = buy_request(), f"{module}:audio"
    booked = asyncio.run(book("acme-video"))

    for command in ["check", audio], ["unsettled", "list", "--server", audio]:
        status, _, errors = run_here(capsys, *command)
        assert status == 1 and "'acme-video'" in errors
    status, _, errors = run_here(capsys, "buyers", "erase", "acme", "--yes")
    assert status == 1 and "name its code with --server" in errors
    status, _, errors = run_here(capsys, "store", "adopt")
    assert status == 1 and "--server" in errors
    assert asyncio.run(book("acme-video")) == booked
    status, out, _ = run_here(capsys, "store", "adopt", "--server", audio, "--json")
    assert status == 0 and json.loads(out)["agent"] == "acme-audio"
    [done] = json.loads(run_here(capsys, "actions", "--action", "store", "--json")[1])
    assert (done["action"], done["target"]) == ("store.adopt", "acme-audio")

    assert asyncio.run(book("acme-audio")) == booked
    with pytest.raises(ConfigError, match="acme-audio"):
        asyncio.run(book("acme-video"))


@pytest.mark.slow
async def test_commands_with_no_server_named_work_on_any_agents_store_and_serving_does_not():
    async with running() as agent:
        await agent.book()
    assert adcp_http("webhooks", "rotate-key").returncode == 0
    for flags in ["--stdio"], ["--workers", "2", "--port", free_port()]:
        refused = adcp_http("serve", *flags, input="")
        assert refused.returncode == 1 and "'acme-video'" in refused.stderr


async def test_the_reference_seller_keeps_its_store_when_its_publisher_is_renamed():
    async def serve():
        seller = Seller(SellerOptions(catalogue=catalogue))
        app = create_app(seller)
        async with app.router.lifespan_context(app):
            await seller.shared.put("notes", seller.name, {})
        return seller.name

    catalogue = Path(shutil.copy(EXAMPLE_CATALOGUE, "catalogue.toml"))
    name = await serve()
    catalogue.write_text(catalogue.read_text().replace(name, "Renamed"))
    assert await serve() == "Renamed"
    with pytest.raises(ConfigError, match=r"'adcp_http\.seller'"):
        async with running():
            pass


@pytest.mark.slow
def test_the_banner_names_the_store_and_says_when_it_is_new(tmp_path):
    for words in "Made a new, empty store: ", "The store is ":
        with Served(tmp_path) as worker:
            asyncio.run(until(lambda: "Try it" in worker.log))
            assert f"{words}sqlite:///{tmp_path / FILE}\n" in worker.log


@pytest.mark.slow
async def test_a_replaced_worker_does_not_start_on_a_new_store(tmp_path):
    Path("agents.py").write_text(MODULE)
    with Served(tmp_path, "agents:video", "--workers", "2", MCP_AUTH="none") as worker:
        async with Rpc(worker.url) as rpc:
            await rpc.call("create_media_buy", buy_request())
        shutil.rmtree(".adcp")
        for child in psutil.Process(worker.process.pid).children():
            child.kill()
        await until(lambda: "its file does not exist" in worker.log)
        assert not FILE.exists()


@pytest.mark.slow
def test_a_warm_lambda_instance_takes_no_booking_in_an_emptied_store(redis, tmp_path):
    with Instance(tmp_path, MCP_STORE_URL=redis.fresh_url()) as instance:
        assert "media_buy_id" in instance.call("create_media_buy", request := buy_request())
        with redis.client() as client:
            client.flushall()
        assert code(instance.call("create_media_buy", request)) == "SERVICE_UNAVAILABLE"


@pytest.mark.slow
def test_the_sellers_commands_make_no_store_in_the_wrong_folder():
    command = [sys.executable, "-m", "adcp_http.seller", "pending"]
    ended = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert ended.returncode == 1 and "There is no store at" in ended.stderr
    assert not FILE.exists()


async def test_a_redis_that_starts_to_evict_takes_no_booking(redis, caplog):
    async with running(url := redis.fresh_url(), lease_seconds=0.1) as agent:
        await agent.book()
        with redis.client() as client:
            client.config_set("maxmemory-policy", "allkeys-lru")
            try:
                client.delete(*client.keys("*:reply/*"), *client.keys("*:spent/*"))
                await agent.refuses()
                async with running(f"{url}&dangerously_ignore=maxmemory-policy") as waived:
                    await waived.book()
            finally:
                client.config_set("maxmemory-policy", "noeviction")
        await agent.becomes(200)
    assert "maxmemory-policy is allkeys-lru" in caplog.text


async def test_keys_that_redis_evicted_are_not_booked_again_once_it_stops_evicting(redis, caplog):
    async with running(url := redis.fresh_url(), lease_seconds=0.1) as agent:
        await agent.book()
        with redis.client() as client:
            # Only keys that expire are evicted, so this spares all but the booking's own.
            for key in client.keys("*"):
                client.persist(key)
            for key in client.keys("*:reply/*") + client.keys("*:spent/*"):
                client.expire(key, 1000)
            try:
                client.config_set("maxmemory-policy", "volatile-ttl", "maxmemory", 1)
                await until(lambda: not client.keys("*:reply/*") + client.keys("*:spent/*"))
                await agent.refuses()
            finally:
                client.config_set("maxmemory-policy", "noeviction", "maxmemory", 0)
        await agent.refuses()
    assert "Redis has evicted" in caplog.text
    async with running(url) as restarted:
        await restarted.book()


@pytest.mark.parametrize(
    ("setting", "bad", "good"),
    [
        ("appendfsync", "everysec", "always"),
        pytest.param("appendonly", "no", "yes", marks=pytest.mark.slow),
        ("maxmemory", "1", "0"),
        ("replicaof", "127.0.0.1 {port}", "no one"),
    ],
)
async def test_readiness_follows_what_redis_can_keep(redis, setting, bad, good):
    def change(value):
        words = [setting] if setting == "replicaof" else ["CONFIG", "SET", setting]
        with redis.client() as client:
            client.execute_command(*words, *value.format(port=redis.port).split())

    async with running(redis.fresh_url(), lease_seconds=0.1) as agent:
        await agent.book()
        change(bad)
        try:
            await agent.becomes(503)
            assert code(await agent.buy(buy_request())) == "SERVICE_UNAVAILABLE"
        finally:
            change(good)
        await agent.resumes()


@pytest.mark.parametrize("setting", ["default_transaction_read_only = on", "fsync = off"])
async def test_readiness_follows_what_postgresql_can_keep(postgresql, setting):
    async with running(postgresql.fresh_url(), lease_seconds=0.1) as agent:
        await agent.book()
        postgresql.sql(f"ALTER SYSTEM SET {setting}")
        postgresql.sql("SELECT pg_reload_conf()")
        try:
            await agent.becomes(503)
            assert code(await agent.buy(buy_request())) == "SERVICE_UNAVAILABLE"
        finally:
            postgresql.sql("ALTER SYSTEM RESET ALL")
            postgresql.sql("SELECT pg_reload_conf()")
        await agent.resumes()


@pytest.mark.slow
async def test_a_full_disk_is_not_ready(tmp_path):
    import resource

    Path("agents.py").write_text(MODULE)
    settings = {"MCP_AUTH": "none", "MCP_LEASE_SECONDS": 0.1, "MCP_CALL_LOG": "false"}
    with Served(tmp_path, "agents:video", **settings) as worker:
        async with Rpc(worker.url) as rpc:
            ready = f"{worker.url}/ready"
            await rpc.call("create_media_buy", buy_request())
            limits = resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (200_000, limits[1]))
            failures = 0
            while failures < 5:
                failed = code(await rpc.call("create_media_buy", buy_request()))
                failures = failures + 1 if failed else 0
            assert [(await rpc.http.get(ready)).status_code for _ in range(3)] == [503] * 3

            resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, limits)
            assert (await rpc.http.get(ready)).status_code == 200
            assert "media_buy_id" in await rpc.call("create_media_buy", buy_request())
