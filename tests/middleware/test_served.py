"""The stack in a whole agent, under plain `uvicorn adcp_http:app`."""

import asyncio
import re
import socket
from collections import Counter
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from starlette.responses import Response

from adcp_http import AdcpServer, HttpTransportOptions, create_app, public
from adcp_http.store import StoreUnavailable
from tests.support.issuer import Issuer
from tests.support.nginx import Nginx
from tests.support.rpc import Rpc, request, tool_call
from tests.support.samples import buy_reply, buy_request, products_request
from tests.support.stack import http_scope
from tests.support.worker import Worker, free_port

AGENT = """
from adcp_http import AdcpServer

server = AdcpServer(name="mirror", version="1")

@server.tool
async def get_products(request, ctx):
    seen = {"ip": ctx.http.ip, "url": ctx.http.base_url, "principal": ctx.auth_info.principal}
    return {"products": [], "cache_scope": "public", "ext": {"seen": seen}}
"""
TOKEN = "acme-secret"
FORGED = {"x-forwarded-for": "192.0.2.66", "x-forwarded-proto": "https"}


def agent(folder, **variables):
    (folder / "mirror.py").write_text(AGENT)
    usual = {"MCP_SERVER": "mirror:server", "MCP_AUTH_TOKENS": f"acme:{TOKEN}"}
    return Worker(folder, **usual | variables)


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as running:
        yield running


@pytest.fixture(scope="module")
def trusting(tmp_path_factory, issuer):
    port = free_port()
    with agent(
        tmp_path_factory.mktemp("trusting"),
        port=port,
        MCP_TRUST_PROXY="127.0.0.1",
        MCP_AUTH_JWT_ISSUER=issuer.url,
        MCP_AUTH_JWT_AUDIENCE=f"http://127.0.0.1:{port}/mcp",
        MCP_AUTH_REQUIRED_SCOPES="buy",
    ) as worker:
        yield worker


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two workers on one store that trust no proxy. Each test calls from an address of its own."""
    folder = tmp_path_factory.mktemp("pair")
    settings = {"MCP_RATE_LIMIT_MAX": 200, "MCP_RATE_LIMIT_WINDOW_MS": 3_600_000}
    with (
        agent(folder, **settings) as first,
        agent(folder, flags=["--root-path", "/ads", "--http", "h11"], **settings) as second,
    ):
        yield first, second


def rpc_from(address, *urls, **arguments):
    """A client whose connections come from another loopback address."""
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        pytest.skip(f"this machine has no loopback address {address}")
    rpc = Rpc(*urls, token=TOKEN, **arguments)
    transport = httpx2.AsyncHTTPTransport(local_address=address, verify=False)
    rpc.http = httpx2.AsyncClient(transport=transport, timeout=60)
    return rpc


async def seen_by(rpc):
    async with rpc:
        return (await rpc.call("get_products", products_request()))["ext"]["seen"]


@pytest.mark.parametrize("forwarded_for", ["192.0.2.66", "192.0.2.66:5555", "unknown"])
async def test_a_local_client_cannot_choose_its_address(pair, forwarded_for):
    worker, headers = pair[0], FORGED | {"x-forwarded-for": forwarded_for}
    seen = await seen_by(Rpc(worker.url, token=TOKEN, headers=headers))
    assert (seen["ip"], seen["url"]) == ("127.0.0.1", worker.url)
    assert "192.0.2.66" not in worker.log


async def test_under_h11_and_a_root_path(pair):
    seen = await seen_by(Rpc(pair[1].url, token=TOKEN, headers=FORGED))
    assert (seen["ip"], seen["url"]) == ("127.0.0.1", f"{pair[1].url}/ads")


async def test_behind_nginx_a_forged_header_changes_nothing(trusting, tmp_path):
    site = f"""location / {{
        proxy_pass {trusting.url};
        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
        proxy_set_header X-Forwarded-Proto $scheme;
        proxy_set_header X-Forwarded-Host $http_host;
    }}"""
    headers = FORGED | {"host": "seller.localhost", "x-forwarded-host": "other.invalid"}
    with Nginx(tmp_path, site) as nginx:
        seen = await seen_by(rpc_from("127.0.0.2", nginx.url, headers=headers))
    assert (seen["ip"], seen["url"]) == ("127.0.0.2", "http://seller.localhost")


async def test_going_round_the_proxy_gains_nothing(trusting):
    seen = await seen_by(rpc_from("127.0.0.3", trusting.url, headers=FORGED))
    assert (seen["ip"], seen["url"]) == ("127.0.0.3", trusting.url)
    async with Rpc(trusting.url, token=TOKEN, headers={"host": "other.invalid"}) as rpc:
        refused = await rpc.post(request("tools/list"))
    assert refused.status_code == 403
    assert "MCP_ALLOWED_HOSTS" in refused.json()["error"]["message"]


@pytest.mark.parametrize(("workers", "most"), [(1, 200), (2, 220)])
@pytest.mark.slow
async def test_real_workers_share_the_limit(pair, workers, most):
    async with rpc_from(f"127.0.1.{workers}", *(worker.url for worker in pair[:workers])) as rpc:

        async def many():
            return [await rpc.post(request("tools/list")) for _ in range(40)]

        replies = [
            reply for run in await asyncio.gather(*(many() for _ in range(7))) for reply in run
        ]
    statuses = Counter(reply.status_code for reply in replies)
    assert 200 <= statuses[200] == len(replies) - statuses[429] <= most
    refused = replies[-1]
    error = refused.json()["error"]["data"]["adcp_error"]
    assert (error["code"], refused.json()["id"]) == ("RATE_LIMITED", None)
    assert error["retry_after"] == int(refused.headers["retry-after"]) > 0


async def test_the_official_client_logs_in_from_our_401(trusting, issuer):
    async def consent(url):
        async with httpx2.AsyncClient(follow_redirects=True) as browser:
            await browser.get(url)

    visits = []

    async def open_url(url):
        visits.append(asyncio.create_task(consent(url)))

    async with (
        httpx2.AsyncClient(auth=BrowserAuth("tests", open_url=open_url), timeout=60) as http,
        Client(streamable_http_client(f"{trusting.url}/mcp", http_client=http)) as client,
    ):
        result = await client.call_tool("get_products", products_request())
    await asyncio.gather(*visits)
    assert result.structured_content["ext"]["seen"]["principal"] == f"jwt:{issuer.url}#buyer-1"
    assert {"/register", "/authorize", "/token", "/keys"} <= set(issuer.requests)


def post_raw(worker, headers, body=b""):
    connection = socket.create_connection(("127.0.0.1", worker.port), timeout=60)
    start = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}"
    connection.sendall(start.encode() + b"\r\n\r\n" + body)
    return connection


async def test_huge_and_broken_bodies_leave_the_worker_well(trusting):
    with post_raw(trusting, "Content-Length: 50000000") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    post_raw(trusting, "Content-Length: 100", b'{"jsonrpc"').close()

    async def fifty_megabytes():
        for _ in range(50):
            yield b" " * 1_000_000

    async with Rpc(trusting.url, token=TOKEN) as rpc:
        refused = await rpc.http.post(
            f"{trusting.url}/mcp", content=fifty_megabytes(), headers=rpc.headers
        )
    assert refused.status_code == 413
    assert "MCP_BODY_SIZE_LIMIT" in refused.json()["error"]["message"]
    assert (await seen_by(Rpc(trusting.url, token=TOKEN)))["principal"] == "acme"
    assert "Traceback" not in trusting.log


@pytest.fixture
async def server():
    made = AdcpServer(name="shop", version="1", store="memory://")

    @made.tool
    async def create_media_buy(request, ctx):
        return buy_reply()

    yield made
    await made.close()


@asynccontextmanager
async def legacy_stream(app):
    """Opens /sse in process, and yields the path that it announces."""
    incoming, outgoing = asyncio.Queue(), asyncio.Queue()
    incoming.put_nowait({"type": "http.request"})
    scope = http_scope("/sse", {"accept": "text/event-stream"}, method="GET")
    stream = asyncio.create_task(app(scope, incoming.get, outgoing.put))
    assert (await outgoing.get())["status"] == 200
    while not (found := re.search(rb"/sse/message\S+", (await outgoing.get())["body"])):
        pass
    yield found[0].decode()
    incoming.put_nowait({"type": "http.disconnect"})
    await stream


@pytest.mark.parametrize("variables", [{}, {"MCP_AUTH_TOKENS": " ", "MCP_AUTH": ""}])
async def test_forgetting_auth_leaves_every_transport_shut(server, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    app = create_app(server, HttpTransportOptions(legacy_sse_enabled=True))
    purchase = tool_call("create_media_buy", buy_request())
    part = {"kind": "data", "data": {"skill": "create_media_buy", "input": buy_request()}}
    message = {"kind": "message", "role": "user", "messageId": "1", "parts": [part]}
    async with Rpc(app=app) as rpc:
        replies = [
            await rpc.post(purchase),
            await rpc.http.post(
                "http://localhost/a2a", json=request("message/send", {"message": message})
            ),
        ]
        async with legacy_stream(app) as endpoint:
            replies.append(await rpc.http.post(f"http://localhost{endpoint}", json=purchase))
        await rpc.initialize()
        replies.append(await rpc.post(purchase))
    for reply in replies:
        assert reply.status_code == 401
        assert reply.headers["www-authenticate"].startswith("Bearer realm=")
    async with Rpc(app=app, token=app.stack.token_file.read_text().strip()) as rpc:
        assert "media_buy_id" in await rpc.call("create_media_buy", buy_request())


async def test_only_auth_none_opens_the_tools(server, monkeypatch):
    monkeypatch.setenv("MCP_AUTH", "None")
    async with Rpc(app=create_app(server)) as rpc:
        assert "media_buy_id" in await rpc.call("create_media_buy", buy_request())


@pytest.mark.parametrize("path", ["/mcp", "/a2a", "/sse/message", "/mine"])
async def test_the_guards_cover_every_route(server, path):
    async def mine(request):
        return Response(await request.body())

    options = HttpTransportOptions(body_size_limit=1024, rate_limit_max=2, legacy_sse_enabled=True)
    app = create_app(server, options)
    app.add_route("/mine", public(mine), ["POST"])
    async with Rpc(app=app) as rpc:
        url = f"http://localhost{path}"
        fits, large, late = [await rpc.http.post(url, content=b" " * n) for n in (1024, 1025, 1)]
    assert fits.status_code in (200, 400, 415)
    assert path != "/mine" or len(fits.content) == 1024
    assert (large.status_code, late.status_code) == (413, 429)
    assert {reply.headers["x-frame-options"] for reply in (fits, large, late)} == {"DENY"}


async def test_a_store_outage_leaves_health_and_the_limit_and_books_nothing():
    server, booked = AdcpServer(name="shop", version="1", store="memory://"), []

    @server.tool
    async def create_media_buy(request, ctx):
        booked.append(request)
        return buy_reply()

    async def fail(*_, **__):
        raise StoreUnavailable("down")

    app = create_app(server, HttpTransportOptions(auth="none", rate_limit_max=3))
    working = {name: getattr(server.store, name) for name in ("get", "scan", "commit")}
    vars(server.store).update(dict.fromkeys(working, fail))
    async with Rpc(app=app) as rpc:
        for _ in range(3):
            error = (await rpc.call("create_media_buy", buy_request()))["adcp_error"]
            assert (error["code"], error["recovery"]) == ("SERVICE_UNAVAILABLE", "transient")
        assert (await rpc.post(request("tools/list"))).status_code == 429
        assert (await rpc.http.get("http://localhost/health")).status_code == 200
    vars(server.store).update(working)
    await app.close()
    assert booked == []
