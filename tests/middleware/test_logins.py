"""What starts a login, and what `authenticate` can tell a caller, through a whole app."""

import pytest
from starlette.exceptions import HTTPException

from adcp_http import AdcpError, AdcpServer, AuthInfo, HttpTransportOptions, create_app
from tests.support.rpc import Rpc, initialize, request
from tests.support.samples import products_reply
from tests.support.signing import new_buyer

OAUTH = {"jwt_issuer": "http://127.0.0.1:1", "jwt_audience": "agent"}


def app_for(*, public=False, authenticate=None, **options):
    server = AdcpServer("acme", "1", store="memory://")
    app = create_app(server, HttpTransportOptions(**options), authenticate=authenticate)

    @server.tool(public=public)
    async def get_products(request):
        return products_reply()

    return app


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        (OAUTH, 401),
        (OAUTH | {"stateless": True}, 401),
        (OAUTH | {"auth_challenge_handshake": False}, 200),
        (OAUTH | {"public": True}, 200),
        (OAUTH | {"public": True, "auth_challenge_handshake": True}, 401),
        (OAUTH | {"auth_tokens": "a:b"}, 200),
        (OAUTH | {"authenticate": lambda http: None}, 200),
        (OAUTH | {"signing_buyers": [new_buyer("acme")[1]]}, 200),
        ({"auth_tokens": "a:b", "auth_challenge_handshake": True}, 401),
    ],
)
async def test_a_handshake_without_credentials(settings, status):
    app = app_for(**settings)
    async with Rpc(app=app) as rpc:
        replies = [await rpc.post(request(name)) for name in ("server/discover", "tools/list")]
        rpc.shook_hands = True
        replies.append(await rpc.post(initialize()))
    await app.close()
    assert {reply.status_code for reply in replies} == {status}
    if status == 401 and "jwt_issuer" in settings:
        assert all("resource_metadata=" in each.headers["www-authenticate"] for each in replies)


async def test_the_legacy_stream_is_challenged_and_the_documents_are_not():
    app = app_for(legacy_sse_enabled=True, **OAUTH)
    async with Rpc(app=app) as rpc:
        refused = await rpc.http.get("http://localhost/sse", headers={"accept": "text/plain"})
        assert "oauth-protected-resource/sse" in refused.headers["www-authenticate"]
        for name in ("oauth-protected-resource/sse", "agent-card.json"):
            assert (await rpc.http.get(f"http://localhost/.well-known/{name}")).status_code == 200
    await app.close()


@pytest.mark.parametrize("path", ["/mcp", "/a2a"])
@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (AdcpError("AUTH_INVALID", "Said so"), 401, "AUTH_INVALID"),
        (AdcpError("AUTH_MISSING", "Said so"), 401, "AUTH_MISSING"),
        (AdcpError("ACCOUNT_SUSPENDED", "Said so", suggestion="Pay"), 403, "ACCOUNT_SUSPENDED"),
        (AdcpError("RATE_LIMITED", "Said so", retry_after=7), 429, "RATE_LIMITED"),
        (AdcpError("SERVICE_UNAVAILABLE", "Said so"), 503, "SERVICE_UNAVAILABLE"),
        (HTTPException(403, "Said so"), 403, "PERMISSION_DENIED"),
    ],
)
async def test_what_authenticate_raises_reaches_the_caller(path, error, status, code):
    def authenticate(http):
        raise error

    app = app_for(authenticate=authenticate)
    async with Rpc(app=app) as rpc:
        reply = await rpc.http.post(f"http://localhost{path}", json=initialize())
    await app.close()
    told = reply.json()["error"]["data"]["adcp_error"]
    assert (reply.status_code, told["code"], told["message"]) == (status, code, "Said so")
    assert not isinstance(error, AdcpError) or told == error.to_json()
    assert ("www-authenticate" in reply.headers) == (status == 401)
    assert reply.headers.get("retry-after") == ("7" if status == 429 else None)


async def test_a_caller_that_has_expired_is_refused():
    app = app_for(authenticate=lambda http: AuthInfo("partner:a", expires_at=1))
    async with Rpc(app=app) as rpc:
        assert (await rpc.post(request("tools/list"))).status_code == 401
    await app.close()
