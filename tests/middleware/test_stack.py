import asyncio
import gc
import json
import logging

import pytest
from mangum import Mangum
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount

from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.store import StoreUnavailable
from tests.support.stack import BEARER, call, make_stack

PAGE = "http://localhost:6274"


def raising(error):
    async def app(scope, receive, send):
        raise error

    return app


async def test_guards_run_in_order():
    """A request that is wrong in every way is put right, one guard at a time."""
    stack = make_stack(
        trust_proxy="loopback",
        allowed_hosts="seller.localhost",
        cors_origin=PAGE,
        rate_limit_max=1,
        body_size_limit=1,
    )
    headers = {"x-forwarded-for": "192.0.2.1", "x-forwarded-host": "seller.localhost"}
    assert (await call(stack, headers=headers)).status == 200
    headers |= {"x-forwarded-host": "other.invalid", "origin": "http://other.invalid"}
    headers |= {"authorization": "Bearer wrong"}
    steps = [
        ({}, "MCP_ALLOWED_HOSTS", False, False),
        ({"x-forwarded-host": "seller.localhost"}, "MCP_CORS_ORIGIN", False, False),
        ({"origin": PAGE}, "MCP_RATE_LIMIT_MAX", True, True),
        ({"x-forwarded-for": "192.0.2.2"}, "credentials", True, True),
        ({"x-forwarded-for": "192.0.2.3", **BEARER}, "MCP_BODY_SIZE_LIMIT", True, True),
    ]
    for fix, complaint, has_cors, is_counted in steps:
        headers |= fix
        reply = await call(stack, headers=headers, chunks=[b"xx"])
        assert complaint in reply["message"]
        assert reply.headers["x-frame-options"] == "DENY"
        assert ("access-control-allow-origin" in reply.headers) == has_cors
        assert ("ratelimit-limit" in reply.headers) == is_counted


async def test_every_reply_has_one_set_of_cors_and_security_headers():
    stack = make_stack(cors_origin=PAGE, rate_limit_max=4, body_size_limit=1)
    origin = {"origin": PAGE}
    replies = [
        await call(stack, "/mcp", origin),
        await call(stack, "/private", origin),
        await call(stack, "/mcp", origin, chunks=[b"xx"]),
        await call(stack, "/broken", origin),
        await call(stack, "/mcp", origin),
        await call(stack, "/health", origin),
        await call(
            stack, "/mcp", origin | {"access-control-request-method": "POST"}, method="OPTIONS"
        ),
    ]
    assert [reply.status for reply in replies] == [200, 401, 413, 500, 429, 200, 204]
    for reply in replies:
        assert reply.headers.getlist("access-control-allow-origin") == [PAGE]
        assert reply.headers.getlist("x-content-type-options") == ["nosniff"]
        assert reply.headers.getlist("vary") == ["Origin"]


async def test_a_stream_has_the_headers_too():
    reply = await call(
        make_stack(StreamingResponse(iter([b"a", b"b"]))), asgi={"spec_version": "2.4"}
    )
    assert (reply.body, reply.headers["x-frame-options"]) == (b"ab", "DENY")


async def test_a_reused_reply_does_not_gather_headers():
    stack = make_stack(Response(b"same"))
    first, second = await call(stack), await call(stack)
    assert len(first.headers) == len(second.headers)


async def test_an_unexpected_error_is_logged_and_not_shown(caplog):
    reply = await call(make_stack(), "/broken")
    assert (reply.status, reply["reason"]) == (500, "unavailable")
    assert b"marker-42" not in reply.body
    assert "marker-42" in caplog.text


async def test_an_error_after_the_reply_began_is_left_to_the_server():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        raise RuntimeError("late")

    with pytest.raises(RuntimeError, match="late"):
        await call(make_stack(app))


async def test_a_store_outage_inside_is_retryable():
    reply = await call(make_stack(raising(StoreUnavailable("marker-42"))))
    assert (reply.status, reply.headers["retry-after"]) == (503, "1")
    assert b"marker-42" not in reply.body


async def test_a_refusal_keeps_its_own_challenge():
    own = (b"WWW-Authenticate", b'Signature error="x"')
    reply = await call(make_stack(raising(Refusal(401, "auth_invalid", "No", headers=[own]))))
    assert [line for line in reply.headers.raw if b"authenticate" in line[0].lower()] == [own]


@pytest.mark.parametrize("path", ["/health", "/ready", "/metrics", "/health/"])
async def test_probes_take_any_host_and_are_not_counted_or_authenticated(path):
    stack = make_stack(rate_limit_max=1)
    for _ in range(3):
        reply = await call(stack, path, {"host": "10.0.0.7", "authorization": "Bearer no"})
        assert reply.status == 200
    assert (await call(stack)).status == 200


async def test_other_scopes_pass_untouched():
    seen = []

    async def app(scope, receive, send):
        seen.append((scope, receive, send))

    await make_stack(app)({"type": "lifespan"}, "receive", "send")
    assert seen == [({"type": "lifespan"}, "receive", "send")]


@pytest.mark.parametrize(
    ("root_path", "path", "prefix", "below"),
    [
        ("", "/mcp/", "", "/mcp"),
        ("", "/", "", ""),
        ("/api", "/api/mcp", "/api", "/mcp"),
        ("/api", "/api", "/api", ""),
        ("/api/", "/api//mcp", "/api", "/mcp"),
        ("/api/", "/api/mcp", "/api", "/mcp"),
        ("/", "//mcp", "", "/mcp"),
        ("/prod", "/mcp", "/prod", "/mcp"),
        ("/m", "/mcp", "/m", "/mcp"),
    ],
)
async def test_prefix_and_path(root_path, path, prefix, below):
    reply = await call(make_stack(), path, root_path=root_path)
    assert (reply["prefix"], reply["path"]) == (prefix, below)


async def test_prefix_under_nested_mounts():
    app = Starlette(routes=[Mount("/a", routes=[Mount("/b", make_stack())])])
    reply = await call(app, "/a/b/mcp")
    assert (reply["prefix"], reply["path"]) == ("/a/b", "/mcp")


def test_lambda_sees_the_gateways_client_and_host():
    handler = Mangum(make_stack(serverless=True), lifespan="off")
    event = {
        "version": "2.0",
        "rawQueryString": "",
        "headers": {"host": "abc.example.com", "x-forwarded-for": "192.0.2.66, 192.0.2.1"},
        "requestContext": {"http": {"method": "POST", "path": "/mcp", "sourceIp": "192.0.2.1"}},
    }
    with asyncio.Runner():
        seen = json.loads(handler(event, None)["body"])
    assert [seen[name] for name in ("ip", "scheme", "host", "prefix", "path")] == [
        "192.0.2.1", "https", "abc.example.com", "", "/mcp",
    ]  # fmt: skip


@pytest.mark.parametrize("size", [1024, 1025])
@pytest.mark.parametrize("style", ["declared", "whole", "chunked"])
async def test_the_body_limit_is_exact(size, style):
    headers = {"content-length": str(size)} if style == "declared" else {}
    chunks = [b"x"] * size if style == "chunked" else [b"x" * size]
    reply = await call(make_stack(body_size_limit="1kb"), headers=headers, chunks=chunks)
    if size == 1024:
        assert reply["size"] == 1024
    else:
        assert (reply.status, reply["reason"]) == (413, "bad_request")


async def accept(scope):
    pass


@pytest.mark.parametrize("style", ["declared", "whole", "chunked"])
@pytest.mark.parametrize(
    ("size", "headers", "settings", "status"),
    [
        (2**16, {}, {}, 200),
        (2**16 + 1, {}, {}, 401),
        (2**16 + 1, BEARER, {}, 200),
        (2**16 + 1, {}, {"auth": "none"}, 200),
        (2**16 + 1, {}, {"anonymous_body_size_limit": "2mb"}, 200),
        (2**16 + 1, {"signature": "x"}, {}, 401),
        (2**16 + 1, {"signature": "x"}, {"check_signature": accept}, 200),
    ],
)
async def test_a_large_body_needs_credentials(style, size, headers, settings, status):
    if style == "declared":
        headers = headers | {"content-length": str(size)}
    chunks = [b"x" * (size - 1), b"x"] if style == "chunked" else [b"x" * size]
    reply = await call(make_stack(**settings), headers=headers, chunks=chunks)
    assert reply.status == status
    assert status == 200 or "MCP_ANONYMOUS_BODY_SIZE_LIMIT" in reply["message"]


@pytest.mark.parametrize("length", ["50000000", "9" * 5000], ids=["50 MB", "absurd"])
async def test_a_declared_excess_is_refused_unread(length):
    reply = await call(make_stack(), headers={"content-length": length}, chunks=[], complete=False)
    assert reply.status == 413


async def test_a_disconnect_in_mid_body_runs_nothing_and_logs_nothing(caplog):
    caplog.set_level(logging.DEBUG, "adcp_http")
    reply = await call(make_stack(), "/broken", chunks=[b"{"], complete=False)
    assert (reply.status, caplog.text) == (400, "")


async def test_a_trickled_body_is_cut_off():
    stack = make_stack(body_timeout_seconds=0.05)

    async def trickle():
        await asyncio.sleep(0.005)
        return {"type": "http.request", "body": b" ", "more_body": True}

    reply = await call(lambda scope, _, send: stack(scope, trickle, send))
    assert (reply.status, reply.headers["connection"]) == (408, "close")
    assert "MCP_BODY_TIMEOUT_SECONDS" in reply["message"]


async def test_an_ordinary_route_can_still_read_the_body():
    async def app(scope, receive, send):
        body = await Request(scope, receive).body()
        assert scope[EXCHANGE].body == body
        assert await receive() == {"type": "http.disconnect"}
        await Response(body)(scope, receive, send)

    assert (await call(make_stack(app), chunks=[b"a", b"b"])).body == b"ab"


async def test_a_finished_request_frees_its_body_without_the_collector():
    stack = make_stack(Response(b"done"))
    gc.collect()
    gc.disable()
    try:
        before = sum(isinstance(each, Exchange) for each in gc.get_objects())
        await call(stack)
        assert sum(isinstance(each, Exchange) for each in gc.get_objects()) == before
    finally:
        gc.enable()
