import stat
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http.caller import AuthInfo
from adcp_http.middleware.auth.authentication import read_credentials
from adcp_http.middleware.auth.tokens import generated_token
from adcp_http.settings import ConfigError
from tests.support.stack import BEARER, TOKEN, call, make_stack

TOKEN_FILE = Path(".adcp/token")


def basic(text):
    return {"authorization": "Basic " + b64encode(text.encode()).decode()}


@pytest.mark.parametrize(
    "headers",
    [
        BEARER,
        {"authorization": f"bearer   {TOKEN}"},
        {"authorization": "Bearer next-secret"},
        {"x-adcp-auth": TOKEN},
        {"x-adcp-auth": f"Bearer {TOKEN}"},
        basic(f"acme:{TOKEN}"),
        basic(f":{TOKEN}"),
    ],
)
async def test_ways_to_send_a_token(headers):
    stack = make_stack(auth_tokens=f"acme:{TOKEN},acme:next-secret,other:other-secret")
    assert (await call(stack, "/private", headers))["principal"] == "acme"


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": f"Bearer {TOKEN[:-1]}"},
        {"authorization": "Bearer"},
        {"authorization": TOKEN},
        {"authorization": "Basic !!!"},
        {"authorization": "Bearer wrong", "x-adcp-auth": TOKEN},
        {"x-adcp-auth": "wrong"},
        basic(f"other:{TOKEN}"),
        [*BEARER.items(), ("authorization", "Bearer wrong")],
    ],
)
async def test_wrong_credentials_are_refused_even_where_none_are_needed(headers):
    reply = await call(make_stack(), "/mcp", headers)
    assert (reply.status, reply["reason"]) == (401, "auth_invalid")
    assert reply.headers["www-authenticate"] == (
        'Bearer realm="http://localhost/mcp", error="invalid_token"'
    )


async def test_no_credentials_pass_until_a_caller_is_needed():
    stack = make_stack()
    assert (await call(stack, headers={"signature": "sig1=:AA==:"}))["principal"] is None
    reply = await call(stack, "/private")
    assert reply.status == 401
    assert reply.headers["www-authenticate"] == 'Bearer realm="http://localhost/mcp"'


async def test_with_auth_off_everyone_is_anonymous():
    stack = make_stack(auth="none")
    assert (await call(stack, "/private", BEARER))["principal"] == "anonymous"
    assert (stack.token_file, TOKEN_FILE.exists()) == (None, False)


@given(st.sampled_from([b"", b"Basic ", b"Bearer "]), st.binary(min_size=1))
def test_any_authorization_header_counts_as_credentials(scheme, value):
    assert read_credentials({b"authorization": scheme + value})[1] is not None


async def test_a_token_is_generated_once_and_kept_private():
    stack = make_stack(auth_tokens={})
    assert stack.token_file == TOKEN_FILE.absolute()
    assert stat.S_IMODE(TOKEN_FILE.stat().st_mode) == 0o600
    token = TOKEN_FILE.read_text().strip()
    assert len(token) >= 32
    assert (await call(stack, "/private")).status == 401
    reply = await call(make_stack(auth_tokens={}), "/private", {"x-adcp-auth": token})
    assert reply["principal"] == "default"


def test_workers_that_start_together_agree_on_one_token():
    barrier = threading.Barrier(8)

    def start(_):
        barrier.wait()
        return generated_token(TOKEN_FILE)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(8)))) == 1
    assert sorted(path.name for path in TOKEN_FILE.parent.iterdir()) == [".gitignore", "token"]


def test_an_edited_token_file():
    TOKEN_FILE.parent.mkdir()
    TOKEN_FILE.write_text("mine\r\n", encoding="utf-8-sig")
    assert generated_token(TOKEN_FILE) == "mine"
    TOKEN_FILE.write_text("\n")
    with pytest.raises(ConfigError, match="delete the file"):
        generated_token(TOKEN_FILE)


def test_nowhere_to_write_a_token():
    Path(".adcp").touch()
    with pytest.raises(ConfigError, match="MCP_AUTH_TOKENS"):
        make_stack(auth_tokens={})


def test_serverless_instances_need_auth_to_be_configured():
    with pytest.raises(ConfigError, match=r"MCP_AUTH_TOKENS.*MCP_AUTH=none"):
        make_stack(auth_tokens={}, serverless=True)
    for way in ({"check_signature": by_key}, {"authenticate": by_key}, {"auth": "none"}):
        assert make_stack(auth_tokens={}, serverless=True, **way).token_file is None
    assert not TOKEN_FILE.exists()


def by_key(http):
    key = http.headers.get("x-api-key")
    return AuthInfo(f"key:{key}@{http.ip}", ["buy"] if key == "full" else []) if key else None


async def by_key_async(http):
    return by_key(http)


@pytest.mark.parametrize("authenticate", [by_key, by_key_async, lambda http: by_key_async(http)])
async def test_a_callback_names_the_caller(authenticate):
    stack = make_stack(authenticate=authenticate, required_scopes="buy")
    assert (await call(stack, headers={"x-api-key": "full"}))["principal"] == "key:full@127.0.0.1"
    assert (await call(stack, headers=BEARER))["principal"] == "acme"
    assert (await call(stack))["principal"] is None
    assert (await call(stack, headers={"authorization": "Bearer wrong"})).status == 401
    assert (await call(stack, headers={"x-api-key": "weak"})).status == 403


async def test_a_plain_callback_runs_off_the_event_loop():
    stack = make_stack(authenticate=lambda _: AuthInfo(threading.current_thread().name))
    assert (await call(stack))["principal"] != threading.current_thread().name


@pytest.mark.parametrize(
    ("authenticate", "logged"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: True, "must return an AuthInfo")],
)
async def test_a_faulty_callback_lets_nobody_in(authenticate, logged, caplog):
    assert (await call(make_stack(authenticate=authenticate))).status == 500
    assert logged in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auth": "none", "authenticate": by_key}, "never run"),
        ({"authenticate": "by_key"}, "must be a function"),
        ({"required_scopes": "buy"}, "MCP_AUTH_JWT_ISSUER"),
    ],
)
def test_settings_that_could_have_no_effect_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_stack(**settings)
