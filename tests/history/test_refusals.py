"""Requests that reach no tool: a known caller's are in the history, a stranger's in the log."""

import json

import pytest

from adcp_http import AdcpServer, AuthInfo
from adcp_http.signing import generate_key, sign_request
from tests.operations.agent import TOKEN
from tests.support.clock import Clock
from tests.support.operating import adcp_http
from tests.support.rpc import BOTH, request, tool_call
from tests.support.samples import buy_request
from tests.support.signing import new_buyer

pytestmark = pytest.mark.anyio
BUY = tool_call("create_media_buy", buy_request("abcdefgh" * 2))
JSON = {"content-type": "application/json", "accept": BOTH}


def post(rpc, body=BUY, path="/mcp", token=TOKEN, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    login = {"authorization": f"Bearer {token}"} if token else {}
    return rpc.http.post(f"http://localhost{path}", content=content, headers=JSON | login | headers)


def a2a(skill, **fields):
    part = {"data": {"skill": skill, "input": {}}}
    return request("SendMessage", {"message": {"messageId": "m", "parts": [part]}} | fields)


@pytest.mark.parametrize(
    ("how", "outcome", "tool", "said"),
    [
        ({"body": b"{not json"}, "PARSE_ERROR", None, "not valid JSON"),
        ({"body": b"{not json", "path": "/a2a"}, "PARSE_ERROR", None, "not valid JSON"),
        ({"body": b"{", "path": "/sse/message"}, "PARSE_ERROR", None, "not valid JSON"),
        ({"body": b" " * 3000}, "INVALID_REQUEST", None, "MCP_BODY_SIZE_LIMIT"),
        ({"body": BUY | {"jsonrpc": "1"}}, "INVALID_REQUEST", "create_media_buy", "2.0"),
        ({"body": tool_call("buy_it")}, "INVALID_PARAMS", "buy_it", "Unknown tool"),
        ({"body": [tool_call("buy_it")]}, "INVALID_PARAMS", "buy_it", "Unknown tool"),
        ({"body": a2a("buy_it"), "path": "/a2a"}, "INVALID_PARAMS", "buy_it", "Unknown tool"),
        ({"body": request("no/such")}, "METHOD_NOT_FOUND", "no/such", ""),
        ({"content-type": "text/plain"}, "INVALID_REQUEST", "create_media_buy", "Content-Type"),
        ({"origin": "https://other.example"}, "PERMISSION_DENIED", None, "rigin"),
        ({"path": "/mpc"}, "INVALID_REQUEST", "create_media_buy", "nothing at this path"),
    ],
)
async def test_each_layers_refusal_is_kept_once(serve, how, outcome, tool, said):
    stateless = "/sse" not in how.get("path", "")
    server, rpc = serve(stateless=stateless, legacy_sse_enabled=not stateless, body_size_limit=2000)
    await post(rpc, token=None, **how)
    response = await post(rpc, **how)
    [record] = await server.calls.search()
    assert (record.caller, record.outcome, record.tool) == ("acme", outcome, tool)
    assert record.failed and record.verified and said in record.message
    assert (record.ip, record.request_id) == ("127.0.0.1", response.headers["x-request-id"])


async def test_the_rate_limit_names_a_caller_without_asking_the_callback_again(serve):
    asked = []

    async def authenticate(http):
        asked.append(1)
        return AuthInfo("own:cara")

    server, rpc = serve(authenticate=authenticate, rate_limit_max=2, stateless=True)
    stored = (await server.buyers.add("dora")).token
    for token in ["of-cara", stored] * 2 + [TOKEN, "never-seen"]:
        await post(rpc, request("ping"), token=token)
    found = [(r.caller, r.outcome, r.status) for r in await server.calls.search()]
    assert found == [(name, "RATE_LIMITED", 429) for name in ("acme", "dora", "own:cara")]
    assert len(asked) == 1


async def test_a_missing_scope_is_kept_whoever_finds_it(serve):
    server = AdcpServer("acme", "1", store="memory://")

    @server.tool(scopes=["buy"])
    async def create_media_buy(request, ctx): ...

    async def authenticate(http):
        return AuthInfo("own:cara", http.headers["x-scopes"])

    _, rpc = serve(
        server=server, authenticate=authenticate, required_scopes=["use"], stateless=True
    )
    for scopes in "other", "use":
        await post(rpc, token="of-cara", **{"x-scopes": scopes})
    tools, guards = await server.calls.search(caller="own:cara", failed=True)
    assert "buy" in tools.message and tools.key == "abcdefgh"
    assert "use" in guards.message and guards.status == 403


async def test_a_failed_signature_is_kept_under_the_keys_owner_as_unverified(serve, monkeypatch):
    key, buyer = new_buyer("sig")
    server, rpc = serve(signing_buyers=[buyer], signing_required_for=["create_media_buy"])
    body = json.dumps(BUY).encode()
    signed = [
        sign_request("POST", "http://localhost/mcp", JSON, body, each)
        for each in (generate_key("nobodys", "ed25519"), generate_key("sig-1", "ed25519"), key)
    ]
    for headers in signed:
        if headers is signed[-1]:
            Clock(monkeypatch).advance(3600)
        response = await rpc.http.post("http://localhost/mcp", content=body, headers=headers)
        assert response.status_code == 401
    late, forged = await server.calls.search()
    assert (late.caller, late.tool, late.verified) == ("signer:sig", "create_media_buy", False)
    assert "window" in late.message and "signature_invalid" in forged.message


async def test_strangers_are_logged_at_a_bounded_rate_and_never_stored(serve, caplog):
    server, rpc = serve()
    for _ in range(15):
        await post(rpc, path="/secret-path", token=None)
    await post(rpc, token="wrong-token")
    lines = [r.getMessage() for r in caplog.records if r.name == "adcp_http.refusals"]
    assert len(lines) == 11
    assert lines[-1] == "Refused a stranger at 127.0.0.1 with 401: 'The credentials are not valid'"
    assert "secret-path" not in caplog.text
    assert not await server.calls.search()


@pytest.mark.slow
def test_stdio_keeps_its_refusals_too(tmp_path):
    lines = "{not json\n" + json.dumps(tool_call("buy_it"))
    assert adcp_http("serve", "--stdio", input=lines).returncode == 0
    found = json.loads(adcp_http("calls", "--caller", "local", "--json").stdout)
    assert [each["outcome"] for each in found] == ["INVALID_PARAMS", "PARSE_ERROR"]
