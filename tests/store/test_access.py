"""URLs as providers give them out, and users who lack a right."""

import subprocess
import sys
import traceback
import uuid

import pytest

from adcp_http.settings import ConfigError
from adcp_http.store import Add, Notify, Put, StoreUnavailable, hide_password, open_store
from tests.support.certificates import self_signed
from tests.support.services import PostgresServer, RedisServer
from tests.support.stores import until
from tests.support.worker import environment, free_port


async def refusal(store):
    with pytest.raises(ConfigError) as raised:
        await store.get("k")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


@pytest.mark.parametrize(
    "parameters",
    [
        "connect_timeout=10",
        "connect_timeout=0",
        "keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3",
        "tcp_user_timeout=9000&load_balance_hosts=random&client_encoding=auto",
        "gssencmode=disable&channel_binding=prefer&sslsni=1&sslcompression=0",
        "fallback_application_name=acme&options=-c%20work_mem%3D8MB&search_path=public",
    ],
)
async def test_libpq_parameters_work_as_pasted(parameters, postgresql_url, opened):
    assert await opened(f"{postgresql_url}&{parameters}").commit([Add("n", 1)]) == [1]


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("postgresql://127.0.0.1?gssencmode=require", "gssencmode can only be disable or prefer"),
        ("postgresql://db?hostaddr=127.0.0.1", "hostaddr is not supported: write"),
        ("postgresql://127.0.0.1?sslmode=yes", "sslmode can only be"),
        ("postgresql://127.0.0.1?target_session_attrs=standby", "can only be primary"),
        ("postgresql://127.0.0.1?connect_timeout=soon", "connect_timeout is a whole number"),
        ("postgresql://127.0.0.1?sslrootcert=absent.pem", "names no file"),
        ("postgresql://127.0.0.1?sslrootcert=system&sslmode=disable", "needs sslmode=verify-full"),
        ("postgresql://127.0.0.1?channel_binding=require&sslmode=disable", "needs TLS"),
        ("postgresql://127.0.0.1/one?dbname=other", "move dbname"),
        ("postgresql://127.0.0.1?port=5433", "move port"),
        ("postgresql://127.0.0.1?namespace=a&namespace=b", "namespace twice"),
        ("postgresql://127.0.0.1?oauth_client_secret=hunter2", "give a password"),
        ("postgresql://me:hunter2", "check the port"),
        ("me:/hunter2@127.0.0.1", "write sqlite:///path"),
        ("'redis://hunter2@127.0.0.1'", "write sqlite:///path"),
        ("valkey://hunter2@127.0.0.1", "write sqlite:///path"),
        ("redis://127.0.0.1?auth=hunter2", "remove auth"),
        ("redis://127.0.0.1?password=a&hunter2", "%26"),
        ("redis://127.0.0.1?socket_timeout=5", "remove socket_timeout"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "name one host"),
        ("rediss://127.0.0.1?ssl_no_such=1", "check its parameters"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(url, fix):
    with pytest.raises(ConfigError) as raised:
        open_store(url)
    assert fix in str(raised.value)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + hide_password(url)


@pytest.mark.parametrize(
    ("parameters", "fix"),
    [
        ("pgbouncer=true", "does not take pgbouncer: remove it"),
        ("password=a&hunter2=b", "%26"),
        ("statement_timeout=soon", "statement_timeout"),
        ("sslmode=require", "check sslmode"),
        ("channel_binding=require", "or remove channel_binding"),
    ],
)
async def test_what_postgresql_cannot_honour_is_refused(parameters, fix, postgresql_url, opened):
    assert fix in await refusal(opened(f"{postgresql_url}&{parameters}"))


@pytest.mark.slow
async def test_postgresql_is_verified_by_the_systems_authorities(opened, monkeypatch):
    with PostgresServer() as server:
        server.stop()
        pem = self_signed("localhost", server.folder / "server.pem")
        pem.chmod(0o600)
        subprocess.run(["chown", "--reference", server.folder, pem], check=True)
        server.settings |= {"ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem}
        server.start()
        url = server.url.replace("127.0.0.1", "localhost")
        verified = (
            "sslmode=verify-full&sslrootcert=system",
            "sslmode=require&channel_binding=require",
        )

        for parameters in verified:
            assert "certificate verify failed" in await refusal(opened(f"{url}?{parameters}"))
        own_authority = opened(f"{url}?channel_binding=require&sslrootcert={pem}")
        assert await own_authority.commit([Add("n", 1)]) == [1]
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        for total, parameters in enumerate(verified, 2):
            assert await opened(f"{url}?{parameters}").commit([Add("n", 1)]) == [total]
            assert "mismatch" in await refusal(opened(f"{server.url}?{parameters}"))


@pytest.mark.slow
async def test_a_wrong_postgresql_login_is_refused(opened, caplog):
    with PostgresServer() as server:
        server.sql("ALTER USER adcp PASSWORD 'hunter2 @+%'")
        server.stop()
        (server.folder / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256")
        server.start()
        right = server.url.replace("@", ":hunter2%20%40+%25@")

        assert await opened(right).commit([Add("n", 1)]) == [1]
        for wrong in server.url.replace("@", ":hunter2@"), f"{server.url}?password=hunter2":
            assert "check the user and the password" in await refusal(opened(wrong))
        assert "check the user and the password" in await refusal(opened(server.url))
        assert "create it" in await refusal(opened(f"{right}_absent"))
    assert "hunter2" not in caplog.text


async def test_a_postgresql_user_is_told_what_to_be_granted(
    postgresql_server, postgresql_url, opened
):
    server, schema = postgresql_server, postgresql_url.rpartition("=")[2]
    server.sql(f"CREATE USER {schema}")
    store = opened(postgresql_url.replace("adcp@", f"{schema}@"))
    assert "grant it CREATE" in await refusal(store)

    await opened(postgresql_url).commit([Add("n", 1)])
    server.sql(f"REVOKE ALL ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC")
    for right in "USAGE ON", "SELECT, INSERT, UPDATE ON ALL TABLES IN", "DELETE ON ALL TABLES IN":
        assert "lacks a right" in await refusal(store)
        server.sql(f"GRANT {right} SCHEMA {schema} TO {schema}")
    assert "EXECUTE on its functions" in await refusal(store)
    server.sql(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} TO {schema}")

    assert await store.commit([Add("n", 1)]) == [2]


@pytest.fixture
def redis_user(redis_server):
    """Takes ACL rules, and gives a URL in the namespace `acme` for a user who has them."""
    with redis_server.client() as redis:

        def with_rules(rules):
            name = uuid.uuid4().hex
            redis.execute_command("ACL", "SETUSER", name, "on", ">hunter2", *rules.split())
            return redis_server.url.replace("//", f"//{name}:hunter2@") + "?namespace=acme"

        yield with_rules
        for key in redis.keys("acme:*"):
            redis.delete(key)


@pytest.mark.parametrize(
    ("rules", "right"),
    [
        ("~* resetchannels +@all", "&acme:*"),
        ("~other:* &* +@all", "~acme:*"),
        ("~acme:record:* ~acme:format &* +@all", "~acme:*"),
        ("~* &* +@all -@scripting", "+eval"),
        ("~* &* +@all -subscribe", "+subscribe"),
        ("~* &* +@all -zadd -incrby", "+incrby +zadd"),
    ],
)
async def test_a_redis_user_is_told_what_to_be_granted(rules, right, redis_user, opened):
    assert (await refusal(opened(redis_user(rules)))).endswith(f"ACL SETUSER name {right}")
    assert await opened(redis_user(f"{rules} {right}")).commit([Add("n", 1)]) == [1]


async def test_the_rights_that_redis_is_tested_for_are_enough(redis_user, opened):
    asked = await refusal(opened(redis_user("~acme:* &acme:* +info +config|get")))
    url, heard = redis_user(f"~acme:* &acme:* +info +config|get {asked.split(' name ')[1]}"), []
    store = opened(url)
    await opened(url).listen("c", heard.append)
    await store.commit([Add("k/n", 1), Add("k/n", 1), Put("k/gone", b"", 0), Notify("c", "sent")])

    assert await store.scan("k/", limit=9) == [("k/n", b"2")]
    await until(lambda: heard == ["sent"])


async def test_a_missing_authority_for_redis_is_refused(opened):
    url = f"rediss://127.0.0.1:{free_port()}?ssl_ca_certs=absent.pem"
    assert "ssl_ca_certs in the store's URL names no file" in await refusal(opened(url))


async def test_a_wrong_redis_login_is_refused(opened, caplog):
    with RedisServer(requirepass="right") as server:
        for url in server.url, f"{server.url}?password=hunter2":
            assert "check the user and the password" in await refusal(opened(url))
        assert "database" in await refusal(opened(f"{server.url}/99?password=right"))
    with RedisServer(rename_command="AUTH renamed") as server:
        assert "unknown command" in await refusal(opened(f"{server.url}?password=hunter2"))
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
async def test_a_server_that_is_down_is_not_refused(scheme, opened):
    with pytest.raises(StoreUnavailable) as raised:
        await opened(f"{scheme}://127.0.0.1:{free_port()}").get("k")
    assert not isinstance(raised.value, ConfigError)


@pytest.mark.slow
def test_a_refusal_stops_the_start(redis_user):
    url = redis_user("~* resetchannels +@all")
    command = [sys.executable, "-m", "uvicorn", "adcp_http:app", "--port", str(free_port())]
    variables = environment(MCP_STORE_URL=url, MCP_AUTH="none")
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)

    assert done.returncode != 0
    assert "&acme:*" in done.stderr and "hunter2" not in done.stderr
