"""Routes, mounts and WebSockets that a user adds to the app."""

from functools import partial
from pathlib import Path

import pytest
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser, requires
from starlette.endpoints import HTTPEndpoint
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Host, Mount, Route, Router, WebSocketRoute
from starlette.staticfiles import StaticFiles
from websockets import InvalidStatus
from websockets.asyncio.client import connect

import adcp_http
from adcp_http.signing import sign_request
from tests.support.signing import new_buyer
from tests.support.stack import call
from tests.transports.mcp.agent import ALICE, adcp_agent
from tests.transports.mcp.serving import app_of, listening

BEARER = {"authorization": f"Bearer {ALICE}"}
WRONG = {"authorization": "Bearer wrong"}


async def page(request):
    return PlainTextResponse("mine")


class Page(HTTPEndpoint):
    def get(self, request):
        return PlainTextResponse("mine")


async def greet(websocket):
    await websocket.accept()
    caller = websocket.scope["adcp_http.exchange"].auth_info
    await websocket.send_text(f"{websocket.url.scheme} {caller and caller.principal}")
    await websocket.close()


WAYS = {
    "function": lambda mark: Route("/my/page", mark(page)),
    "plain function": lambda mark: Route("/my/{name}", mark(lambda _: PlainTextResponse("mine"))),
    "class": lambda mark: Route("/my/page", mark(Page)),
    "files": lambda mark: Mount("/my", mark(StaticFiles(directory="."))),
    "app": lambda mark: Mount("/my", mark(Starlette(routes=[Route("/page", page)]))),
    "inside a mount": lambda mark: Mount("/my", routes=[Route("/page", mark(page))]),
    "host": lambda mark: Host("localhost", mark(Router([Route("/my/page", page)]))),
}


@pytest.fixture
async def app():
    app = app_of(metrics=False, body_size_limit=1024, allowed_hosts="ads.example.com")
    yield app
    await app.close()


async def status(app, path, headers=(), method="GET", **how):
    return (await call(app, path, headers, method=method, **how)).status


@pytest.mark.parametrize("way", WAYS)
async def test_a_route_needs_credentials(app, way, tmp_path):
    (tmp_path / "page").write_text("mine")
    app.routes.append(WAYS[way](lambda endpoint: endpoint))
    refused = await call(app, "/my/page", method="GET")
    assert refused.status == 401 and refused.headers["www-authenticate"].startswith("Bearer")
    assert await status(app, "/my/page", BEARER) == 200


@pytest.mark.parametrize("way", WAYS)
async def test_a_public_route_does_not(app, way, tmp_path):
    (tmp_path / "page").write_text("mine")
    app.routes.append(WAYS[way](adcp_http.public))
    assert await status(app, "/my/page") == 200
    assert await status(app, "/my/page", WRONG) == 401


async def test_public_opens_that_route_alone(app):
    app.add_route("/both", adcp_http.public(page))
    app.add_route("/both", page, ["POST"])
    app.mount("/in", Router([Route("/open", adcp_http.public(page)), Route("/shut", page)]))
    paths = ("/both", "/in/open", "/in/shut", "/nothing")
    assert [await status(app, path) for path in paths] == [200, 200, 401, 404]
    assert await status(app, "/both", method="POST") == 401
    assert app.url_path_for("page") == "/both"
    with pytest.raises(TypeError, match=r"public\(page\)"):
        adcp_http.public(Route("/", page))


async def test_a_fallback_needs_credentials(app):
    app.router.default = PlainTextResponse("mine")
    assert (await status(app, "/any"), await status(app, "/any", BEARER)) == (401, 200)


async def test_a_signature_is_a_credential():
    key, buyer = new_buyer("acme")
    app = app_of(signing_buyers=[buyer])
    app.add_route("/mine", page)
    signed = sign_request("GET", "http://localhost/mine", {}, b"", key)
    assert await status(app, "/mine", {k.lower(): v for k, v in signed.items()}) == 200
    await app.close()


async def test_with_metrics_off_their_path_is_like_any_other(app):
    app.add_route("/metrics", page)
    assert await status(app, "/metrics", BEARER) == 200
    assert await status(app, "/metrics", BEARER | {"host": "other.invalid"}) == 403
    assert await status(app, "/metrics", BEARER | {"origin": "https://other.invalid"}) == 403
    assert await status(app, "/metrics", WRONG) == await status(app, "/metrics") == 401
    assert await status(app, "/metrics", BEARER, chunks=[bytes(1025)]) == 413


async def test_the_agents_endpoints_are_routes(app):
    async def where(request):
        return PlainTextResponse(str(request.url_for("/mcp")))

    assert {"/mcp", "/a2a", "/health", "/.well-known/jwks.json"} <= {r.path for r in app.routes}
    assert all(isinstance(route, Route) for route in app.routes)
    app.add_route("/where", where)
    app.add_route("/mine", page, name="health")
    assert app.url_path_for("health") == "/mine"
    assert await status(app, "/health\n", BEARER) == await status(app, "/mcp\n", BEARER) == 404
    assert (await call(app, "/where", BEARER, method="GET")).body == b"http://localhost/mcp"


async def test_a_route_in_the_place_of_a_probe_is_guarded_like_any_other(app):
    app.routes[:] = [route for route in app.routes if route.path not in ("/health", "/a2a")]
    app.add_route("/health", page)
    assert (await call(app, "/health", BEARER, method="GET")).body == b"mine"
    assert await status(app, "/health") == 401
    assert await status(app, "/health", BEARER | {"host": "other.invalid"}) == 403
    assert await status(app, "/a2a", BEARER, method="POST") == 404


async def test_requires_sees_the_caller_and_its_scopes():
    def authenticate(http):
        scopes = http.headers.get("x-scopes")
        return None if scopes is None else adcp_http.AuthInfo("carol", scopes.split())

    async def name(request):
        return PlainTextResponse(f"{request.user.is_authenticated} {request.user.display_name}")

    app = adcp_http.create_app(adcp_agent("memory://"), authenticate=authenticate)
    app.add_route("/reports", requires("reports")(name))
    app.add_route("/members", adcp_http.public(requires("authenticated")(name)))
    app.add_route("/open", adcp_http.public(name))
    reply = await call(app, "/reports", {"x-scopes": "other reports"}, method="GET")
    assert reply.body == b"True carol"
    assert await status(app, "/reports", {"x-scopes": "other"}) == 403
    assert await status(app, "/reports") == 401
    assert await status(app, "/members", {"x-scopes": ""}) == 200
    assert await status(app, "/members") == 403
    assert (await call(app, "/open", method="GET")).body == b"False "
    await app.close()


async def test_the_users_own_authentication_middleware_is_not_overruled(app):
    class Staff(AuthenticationBackend):
        async def authenticate(self, connection):
            return AuthCredentials(["staff"]), SimpleUser("dana")

    app.add_middleware(AuthenticationMiddleware, backend=Staff())
    app.add_route("/staff", adcp_http.public(requires("staff")(page)))
    assert await status(app, "/staff") == 200


async def test_the_limiter_counts_true_clients_and_refuses_as_the_agent_does():
    Path(".env").write_text("RATELIMIT_ENABLED=false")
    app = app_of(trust_proxy="loopback", rate_limit_max=0)
    app.add_route("/my/{name}", adcp_http.public(app.state.limiter.limit("2/hour")(page)))

    async def get(client, path="/my/a", **how):
        return await call(app, path, {"x-forwarded-for": client}, method="GET", **how)

    assert [(await get(f"2001:db8::{n}", f"/my/{n}")).status for n in (1, 2)] == [200, 200]
    refused = await get("2001:db8::3")
    assert refused.status == 429 and 3000 < int(refused.headers["retry-after"]) <= 3600
    assert refused["error"]["data"]["adcp_error"]["code"] == "RATE_LIMITED"
    assert "Over 2 requests in 3600 s" in refused["error"]["message"]
    assert (await get("192.0.2.1")).status == 200
    untrusted = [(await get(f"192.0.2.{n}", peer="198.51.100.1")).status for n in (2, 3, 4)]
    assert untrusted == [200, 200, 429]
    await app.close()


async def test_a_misspelt_limit_is_refused_and_a_limiter_of_the_users_is_kept(app):
    for limit in app.state.limiter.limit, partial(app.state.limiter.shared_limit, scope="all"):
        with pytest.raises(adcp_http.ConfigError, match="20/minute"):
            limit("20 a minute")
    app.state.limiter = mine = object()
    assert app.state.limiter is mine
    assert not hasattr(app.state, "other")


async def shake_hands(url, path, headers):
    try:
        async with connect(f"ws{url[4:]}{path}", additional_headers=headers, proxy=None) as socket:
            return await socket.recv()
    except InvalidStatus as refusal:
        return refusal.response.status_code


@pytest.mark.parametrize("path", ["/ws", "/health"])
async def test_a_websocket_passes_the_guards(path):
    app = app_of(rate_limit_max=5, trust_proxy="loopback", allowed_hosts="ads.example.com")
    app.routes.append(WebSocketRoute(path, greet))
    proxied = {"x-forwarded-proto": "https", "x-forwarded-host": "ads.example.com"}
    async with listening(app, ws="auto") as url:
        for headers, outcome in [
            (BEARER | {"x-forwarded-host": "other.invalid"}, 403),
            (BEARER | {"origin": "https://other.invalid"}, 403),
            (WRONG, 401),
            ({}, 401),
            (BEARER, "ws alice"),
            (BEARER | {"origin": url}, "ws alice"),
            (BEARER | proxied | {"origin": "https://ads.example.com"}, "wss alice"),
            (BEARER, 429),
        ]:
            assert await shake_hands(url, path, headers) == outcome, headers


async def test_a_public_websocket_still_checks_its_origin(app):
    app.routes.append(WebSocketRoute("/ws", adcp_http.public(greet)))
    async with listening(app, ws="auto") as url:
        assert await shake_hands(url, "/ws", {}) == "ws None"
        assert await shake_hands(url, "/ws", {"origin": "https://other.invalid"}) == 403
