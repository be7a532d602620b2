"""URLs, and the stores that are refused."""

import sqlite3
import stat
import subprocess
import sys
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from adcp_http.settings import ConfigError
from adcp_http.store import Add, Put, StoreUnavailable, hide_password, open_store
from adcp_http.store.backends.urls import ServerUrl
from tests.support.programs import missing, program
from tests.support.services import PostgresServer, RedisServer
from tests.support.worker import free_port


async def test_sqlite_makes_private_files_on_first_use(opened, tmp_path, monkeypatch):
    store = opened(" SQLite:///a/b/adcp.db\n")
    assert list(tmp_path.iterdir()) == []
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    await store.commit([Put("k", b"1")])

    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("a/**/*")}
    assert modes == {"b": 0o700, "adcp.db": 0o600, "adcp.db-wal": 0o600, "adcp.db-shm": 0o600}
    assert await opened(f"sqlite:///{tmp_path}/a/b/adcp.db").get("k") == [b"1"]


async def test_each_memory_store_is_its_own(opened):
    assert [await opened("memory://").commit([Add("n", 1)]) for _ in range(2)] == [[1], [1]]


@pytest.mark.parametrize(
    ("url", "persistent", "shared"),
    [
        ("memory://", False, False),
        ("sqlite:///adcp.db", True, False),
        ("redis://127.0.0.1", True, True),
        ("rediss://127.0.0.1/2?ssl_ca_certs=ca.pem", True, True),
        ("postgres://127.0.0.1/adcp", True, True),
        ("postgresql://127.0.0.1:5432,127.0.0.2:5433/adcp?sslmode=require", True, True),
        ("postgresql://[::1]:5433/adcp", True, True),
    ],
)
def test_a_store_says_how_far_it_reaches(url, persistent, shared):
    store = open_store(url)
    assert (store.persistent, store.shared_between_hosts) == (persistent, shared)


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("", "write sqlite:///path"),
        ("adcp.db", "write sqlite:///path"),
        ("mysql://me:hunter2@127.0.0.1", "write sqlite:///path"),
        ("host=127.0.0.1 password=hunter2", "write sqlite:///path"),
        ("sqlite://adcp.db", "sqlite:///relative"),
        ("sqlite://me:hunter2@127.0.0.1/adcp", "sqlite:///relative"),
        ("sqlite:///", "sqlite:///relative"),
        ("sqlite:///adcp.db?mode=ro", "only parameter is namespace"),
        ("sqlite:///adcp.db?namespace=../a", "a namespace is"),
        ("sqlite:///:memory:", "write memory://"),
        ("redis://:hunter2@127.0.0.1/adcp", "number of a database"),
        ("redis://hunter2@127.0.0.1", "redis://:password@host"),
        ("redis://:hunter2@127.0.0.1?retry_on_timeout=true", "its parameters are"),
        ("redis://127.0.0.1?ssl_ca_certs=ca.pem", "need rediss://"),
        ("redis://127.0.0.1?namespace=A:b", "a namespace is"),
        ("redis://127.0.0.1?dangerously_ignore=true", "appendonly"),
        ("postgresql://me:hunter2/x@127.0.0.1", "percent-encode"),
        ("postgresql://me:x@hunter2@127.0.0.1", "percent-encode"),
        ("postgresql://me:1#hunter2@127.0.0.1", "percent-encode"),
        ("postgresql://me:1?hunter2@127.0.0.1", "percent-encode"),
        ("postgresql://me:[hunter2]@127.0.0.1", "percent-encode"),
        ("postgresql://127.0.0.1:port?password=hunter2", "check the port"),
    ],
)
def test_a_bad_url_is_refused_with_the_fix_and_no_password(url, fix):
    with pytest.raises(ConfigError) as raised:
        open_store(url)
    assert fix in str(raised.value)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:secret@host:6379/0", "redis://:***@host:6379/0"),
        ("redis://host:6379/0", "redis://host:6379/0"),
        ("postgresql://me@host:5432/db", "postgresql://me@host:5432/db"),
        ("postgresql://me:s@c/r:t@host/db", "postgresql://me:***@host/db"),
        ("postgresql://host/db?password=a&b", "postgresql://host/db?password=***"),
        ("postgresql://me:secret@host?sslpassword=x", "postgresql://me:***@host?sslpassword=***"),
        ("postgresql://me:my_password=1@host", "postgresql://me:***"),
        ("sqlite:////a:b@c/adcp.db", "sqlite:////a:b@c/adcp.db"),
    ],
)
def test_hide_password(url, shown):
    assert hide_password(url) == shown


@pytest.mark.parametrize(("module", "extra"), [("redis", "redis"), ("asyncpg", "postgresql")])
def test_a_missing_driver_names_the_extra(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"adcp-http\[{extra}\]"):
        open_store(f"{extra}://127.0.0.1")


async def test_a_password_is_used_and_never_shown(opened, caplog):
    with RedisServer(requirepass="hunter2@") as server:
        right, wrong = (server.url.replace("//", f"//:hunter2{end}@") for end in ("%40", "x"))
        assert await opened(right).commit([Add("n", 1)]) == [1]
        with pytest.raises(StoreUnavailable, match="invalid username-password") as raised:
            await opened(wrong).get("n")

    assert "Cannot use the store" in caplog.text
    assert "hunter2" not in f"{raised.value} {caplog.text} {opened(right)}"


async def test_a_newer_format_is_refused(store_url, opened, request):
    await opened(store_url).commit([Put("k", b"")])
    namespace = store_url.rpartition("=")[2]
    if store_url.startswith("sqlite"):
        with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
            assert database.execute("PRAGMA user_version").fetchone() == (1,)
            database.execute("PRAGMA user_version = 2")
    elif store_url.startswith("redis"):
        with request.getfixturevalue("redis_server").client() as redis:
            redis.incr(f"{namespace}:format")
    else:
        server = request.getfixturevalue("postgresql_server")
        server.sql(f"UPDATE {namespace}.store_format SET version = version + 1")

    with pytest.raises(ConfigError, match=r"format 2.*upgrade adcp-http"):
        await opened(store_url).get("k")


async def test_another_programs_database_is_refused(opened):
    with closing(sqlite3.connect("theirs.db")) as database:
        database.execute("CREATE TABLE records (name)")
    with pytest.raises(ConfigError, match="another program's database"):
        await opened("sqlite:///theirs.db").get("k")


@pytest.mark.parametrize(
    ("setting", "unsafe", "safe"),
    [
        ("maxmemory-policy", "volatile-lru", "noeviction"),
        ("appendonly", "no", "yes"),
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
    ],
)
async def test_a_redis_that_could_lose_a_record_is_refused(setting, unsafe, safe, opened):
    with RedisServer(**{setting: unsafe}) as server, server.client() as redis:
        store = opened(server.url)
        with pytest.raises(StoreUnavailable) as raised:
            await store.commit([Add("n", 1)])
        assert isinstance(raised.value, ConfigError)
        assert f"{setting} is {unsafe}" in str(raised.value)
        assert f"set {setting} to {safe}" in str(raised.value)

        waived = opened(f"{server.url}?dangerously_ignore={setting}")
        assert await waived.commit([Add("n", 1)]) == [1]
        redis.config_set(setting, safe)
        assert await store.commit([Add("n", 1)]) == [2]


async def test_a_redis_without_config_is_still_checked_for_eviction(opened):
    with RedisServer(rename_command="CONFIG renamed") as server, server.client() as redis:
        waiver = "?dangerously_ignore=appendfsync,no-appendfsync-on-rewrite"
        with pytest.raises(ConfigError, match="appendfsync is hidden") as raised:
            await opened(server.url).get("k")
        assert waiver in str(raised.value)
        assert await opened(server.url + waiver).get("k") == [None]

        redis.execute_command("renamed", "SET", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(ConfigError, match="maxmemory-policy is allkeys-lru"):
            await opened(server.url + waiver).get("k")


@pytest.mark.slow
async def test_a_postgresql_without_fsync_is_refused(opened):
    with PostgresServer(fsync="off") as server:
        with pytest.raises(ConfigError, match="set fsync to on"):
            await opened(server.url).get("k")
        assert await opened(f"{server.url}?dangerously_ignore=fsync").get("k") == [None]


async def test_postgresql_keeps_byte_order_in_a_database_that_does_not(postgresql_server, opened):
    create = "CREATE DATABASE en TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE en"
    try:
        postgresql_server.sql(create)
    except subprocess.CalledProcessError as error:
        missing(f"needs PostgreSQL 15 or later, built with ICU: {error.stderr}")
    store = opened(postgresql_server.url.removesuffix("postgres") + "en")
    await store.commit([Put(key, b"") for key in ("a", "B", "_", "-b")])

    assert [key for key, _ in await store.scan("", limit=9)] == ["-b", "B", "_", "a"]


async def test_rediss_trusts_only_the_given_authority(opened, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)

    tls = {"tls_key_file": key, "tls_cert_file": certificate, "tls_auth_clients": "no"}
    with RedisServer(tls_port=port, **tls):
        url = f"rediss://127.0.0.1:{port}"
        assert await opened(f"{url}?ssl_ca_certs={certificate}").commit([Add("n", 1)]) == [1]
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            await opened(url).get("n")


def test_a_host_outside_ascii_reaches_the_driver_as_browsers_encode_it():
    url = ServerUrl("postgresql://me:ß@straße.invalid:5432,127.0.0.1/adcp", [])
    assert url.for_driver() == "postgresql://me:ß@xn--strae-oqa.invalid:5432,127.0.0.1/adcp"
