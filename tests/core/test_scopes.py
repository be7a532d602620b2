from pathlib import Path

import pytest

from adcp_http import AdcpServer, AuthInfo, ConfigError, HttpTransportOptions
from adcp_http.testing import TestClient
from tests.support.a2a import TOKENS, A2a, data_of, serving
from tests.support.bookings import book, bookings, buy, code
from tests.support.rpc import BOTH, modern, tool_call
from tests.support.samples import buy_request


@pytest.fixture
async def server():
    server = AdcpServer("acme", "1", store="memory://")

    @server.tool(scopes=["ads:buy", "read"])
    async def create_media_buy(request, ctx):
        return await book(request, ctx)

    yield server
    await server.close()


async def over_mcp(http, caller, request):
    body, headers = modern(tool_call("create_media_buy", request))
    headers |= {"accept": BOTH} | ({"authorization": f"Bearer {caller}-token"} if caller else {})
    return (await http.post("/mcp", json=body, headers=headers)).json()["result"][
        "structuredContent"
    ]


async def over_a2a(http, caller, request):
    return data_of(await A2a(http, caller=caller).send("create_media_buy", request))


@pytest.mark.parametrize("send", [over_mcp, over_a2a])
async def test_a_token_needs_every_scope_for_a_replay_too(server, send):
    request = buy_request()
    async with serving(server, auth_token_scopes="ann:read") as narrow:
        refusal = (await send(narrow, "ann", request))["adcp_error"]
        assert (refusal["code"], refusal["recovery"]) == ("SCOPE_INSUFFICIENT", "correctable")
        assert "lack scope ads:buy, which" in refusal["message"]
        assert "media_buy_id" in await send(narrow, "bob", request)
        async with serving(server, auth_token_scopes="ann:read ads:buy") as wide:
            assert "replayed" not in await send(wide, "ann", request)
            assert code(await send(narrow, "ann", request)) == "SCOPE_INSUFFICIENT"
            assert (await send(wide, "ann", request))["replayed"]


async def test_with_no_auth_everyone_has_every_scope(server):
    async with serving(server, auth="none", auth_tokens={}) as http:
        assert "media_buy_id" in await over_mcp(http, None, buy_request())


@pytest.mark.parametrize(
    ("caller", "version", "expected"),
    [
        (AuthInfo("alice"), "3.2", "SCOPE_INSUFFICIENT"),
        (AuthInfo("alice", ["*"]), "3.1", "SCOPE_INSUFFICIENT"),
        (AuthInfo("alice", "ads:buyer unread"), "3.1", "SCOPE_INSUFFICIENT"),
        (AuthInfo("alice", ["read"]), "3.0", "PERMISSION_DENIED"),
        (None, "3.2", "AUTH_MISSING"),
    ],
)
async def test_any_other_caller_has_only_the_scopes_that_it_lists(
    server, caller, version, expected
):
    reply = await buy(server, buy_request(adcp_version=version, context={"n": 1}), caller)
    assert (code(reply), reply["context"]) == (expected, {"n": 1})
    assert not await bookings(server)


async def test_a_test_client_has_them_all_unless_it_names_some(server):
    with TestClient(server) as buyer:
        assert buyer.call("create_media_buy", buy_request()).outcome == "completed"
        reader = buyer.as_caller("reader", scopes=[])
        assert reader.call("create_media_buy", buy_request()).outcome == "SCOPE_INSUFFICIENT"


@pytest.mark.parametrize(
    "written",
    ["ann:read ads:buy", " ann : read, ann:ads:buy,", '{"ann": ["read", "ads:buy"]}'],
)
def test_token_scopes_in_the_environment(written, monkeypatch):
    monkeypatch.setenv("MCP_AUTH_TOKEN_SCOPES", written)
    options = HttpTransportOptions(auth_tokens=TOKENS)
    assert options.auth_token_scopes == {"ann": ("read", "ads:buy")}


@pytest.mark.parametrize(
    ("line", "problem"),
    [('anne = ["read"]', "a name that is not in"), ("ann = []", "no scope"), ('ann = ""', "no")],
)
def test_a_mistake_that_would_leave_a_token_with_every_scope_stops_start_up(line, problem):
    Path("config.toml").write_text(f"[auth.token_scopes]\n{line}\n")
    with pytest.raises(ConfigError, match=problem):
        HttpTransportOptions(auth_tokens=TOKENS)


def test_scopes_that_could_not_hold_are_refused():
    async def get_products(request): ...

    async def get_adcp_capabilities(request): ...

    tool = AdcpServer("acme", "1").tool
    for scopes in "read", ["read buy"], [""]:
        with pytest.raises(TypeError, match="list of single words"):
            tool(scopes=scopes)(get_products)
    with pytest.raises(ValueError, match="is public"):
        tool(scopes=["read"], public=True)(get_products)
    with pytest.raises(ValueError, match="takes no scopes"):
        tool(scopes=["read"])(get_adcp_capabilities)
