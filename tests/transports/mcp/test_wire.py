"""One POST to /mcp, in every revision."""

import base64
import json

import pytest

from tests.support import rpc as wire
from tests.support.rpc import MODERN, Rpc, messages_in, modern, notification, request, tool_call
from tests.support.samples import products_request
from tests.transports.mcp.agent import ALICE, adcp_agent
from tests.transports.mcp.serving import app_of, search, serving, steps

pytestmark = pytest.mark.usefixtures("no_errors_logged")

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]


@pytest.fixture
async def post():
    """Posts a body as it is, to a stateless app."""
    server = adcp_agent("memory://")
    async with Rpc(app=app_of(server, stateless=True, max_batch=3), token=ALICE) as rpc:

        async def post(body, headers=None, *, path="/mcp", method="POST", without=()):
            sent = rpc.headers | {"content-type": "application/json"} | (headers or {})
            content = body if isinstance(body, bytes) else json.dumps(body)
            call = rpc.http.build_request(
                method, f"http://localhost{path}", content=content, headers=sent
            )
            for name in without:
                del call.headers[name]
            return await rpc.http.send(call)

        yield post
    await server.close()


def failure(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize("version", [None, *REVISIONS])
async def test_a_call_returns_the_same_json_as_structure_and_as_text(post, version):
    call = tool_call("get_products", products_request(context={"n": 2**70, "s": 'é"\n\u2028'}))
    response = await post(call, {"mcp-protocol-version": version} if version else None)

    result = response.json()["result"]
    assert response.headers["content-type"] == "application/json"
    assert "mcp-session-id" not in response.headers
    assert result.keys() == {"content", "structuredContent", "isError"}
    assert result["structuredContent"]["context"] == {"n": 2**70, "s": 'é"\n\u2028'}
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"]


@pytest.mark.parametrize(
    ("method", "field"),
    [
        ("resources/list", "resources"),
        ("resources/templates/list", "resourceTemplates"),
        ("prompts/list", "prompts"),
    ],
)
async def test_an_agent_with_only_tools_lists_nothing_else(post, method, field):
    assert (await post(request(method))).json()["result"] == {field: []}
    result = (await post(*modern(request(method)))).json()["result"]
    assert (result[field], result["resultType"], result["ttlMs"]) == ([], "complete", 0)


async def test_an_adcp_error_is_a_result(post):
    result = (await post(tool_call("get_products", {"buying_mode": 7}))).json()["result"]
    assert result["isError"] is True
    assert result["structuredContent"]["adcp_error"]["code"] == "VALIDATION_ERROR"


@pytest.mark.parametrize(
    ("accept", "content_type"),
    [
        ("*/*", "application/json"),
        ("", "application/json"),
        ("application/json", "application/json"),
        ("Application/JSON; charset=utf-8;q=0.5", "application/json"),
        ("text/event-stream", "text/event-stream"),
        ("application/json;q=0, */*", "text/event-stream"),
    ],
)
async def test_any_accept_that_admits_a_reply_gets_one(post, accept, content_type):
    response = await post(request("tools/list"), {"accept": accept})
    [answer] = messages_in(response)
    assert (response.status_code, response.headers["content-type"]) == (200, content_type)
    assert "get_products" in [tool["name"] for tool in answer["result"]["tools"]]


async def test_other_media_types_are_refused(post):
    assert (await post(request("ping"), {"accept": "text/plain"})).status_code == 406
    assert (await post(request("ping"), {"content-type": "text/plain"})).status_code == 415
    with_charset = {"content-type": "Application/JSON; charset=UTF-8"}
    assert (await post(request("ping"), with_charset)).status_code == 200


@pytest.mark.parametrize("path", ["/mcp", "/mcp/"])
async def test_a_trailing_slash_is_not_redirected(post, path):
    response = await post(request("ping"), path=path)
    assert (response.status_code, response.json()["result"]) == (200, {})
    assert "location" not in response.headers


@pytest.mark.parametrize("id", [None, True, [], 1.5, "x" * 257])
async def test_an_id_that_cannot_be_answered_is_refused(post, id):
    assert failure(await post(request("ping", id=id))) == (400, -32600)


@pytest.mark.parametrize("id", [0, "", "0", -1, 2**70])
async def test_an_id_comes_back_as_sent(post, id):
    assert (await post(request("ping", id=id))).json() == {"jsonrpc": "2.0", "id": id, "result": {}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"jsonrpc":"2.0","id":1,"method":"a\x97b"}', (400, -32700)),
        (b"", (400, -32700)),
        ({"a": 1}, (400, -32600)),
        (request("nope/nope"), (200, -32601)),
        (request("resources/read"), (200, -32601)),
        (request("tools/call"), (200, -32602)),
        (tool_call("get_product"), (200, -32602)),
        (tool_call("get_products", ["brief"]), (200, -32602)),
        (request("ping", [1]), (400, -32602)),
        (request("initialize"), (400, -32602)),
    ],
)
async def test_each_kind_of_bad_request_has_its_own_code(post, body, expected):
    assert failure(await post(body)) == expected


@pytest.mark.parametrize(
    ("offered", "agreed"), [("2099-01-01", "2025-11-25"), *zip(REVISIONS, REVISIONS, strict=True)]
)
async def test_the_handshake_agrees_on_a_revision(post, offered, agreed):
    response = await post(wire.initialize(offered), {"mcp-protocol-version": offered})
    assert response.json()["result"] == {
        "protocolVersion": agreed,
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "test-agent", "version": "1.2.3"},
    }
    assert "mcp-session-id" not in response.headers


async def test_an_unknown_revision_is_told_the_known_ones(post):
    response = await post(request("ping"), {"mcp-protocol-version": "1999-01-01"})
    assert failure(response) == (400, -32022)
    assert {MODERN, *REVISIONS} == set(response.json()["error"]["data"]["supported"])


async def test_a_notification_is_accepted_without_a_body(post):
    response = await post(notification("notifications/initialized"))
    assert (response.status_code, response.content) == (202, b"")


@pytest.mark.parametrize("method", ["GET", "DELETE", "PUT"])
async def test_a_stateless_server_takes_only_post(post, method):
    response = await post(b"", method=method)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize(
    "body",
    [
        search(),
        tool_call("no_such_tool"),
        request("tools/call", {"name": []}),
        request("resources/list"),
        [request("ping"), search()],
    ],
)
async def test_credentials_are_asked_for_before_anything_is_revealed(post, body):
    response = await post(body, without=["authorization"])
    assert failure(response) == (401, -32028)
    assert response.headers["www-authenticate"].startswith("Bearer")


@pytest.mark.parametrize(
    "body",
    [wire.initialize(), request("ping"), request("tools/list"), tool_call("get_adcp_capabilities")],
)
async def test_discovery_needs_no_credentials(post, body):
    result = (await post(body, without=["authorization"])).json()["result"]
    assert not result.get("isError")


async def test_progress_turns_the_reply_into_a_stream(post):
    response = await post(search(token=0, before=2))
    found = messages_in(response)
    assert response.headers["x-accel-buffering"] == "no"
    assert steps(found) == [0, 1, "result"]
    assert found[0]["params"] == {"progressToken": 0, "progress": 0, "total": 2}


@pytest.mark.parametrize(
    ("call", "accept"),
    [
        (search(token=0), wire.BOTH),
        (search(before=2), wire.BOTH),
        (search(token=0, before=2), "application/json"),
    ],
    ids=["silent handler", "no token", "no streams accepted"],
)
async def test_without_progress_to_send_the_reply_is_json(post, call, accept):
    assert steps([(await post(call, {"accept": accept})).json()]) == ["result"]


@pytest.mark.parametrize("stateless", [True, False])
async def test_with_json_responses_off_every_reply_is_a_stream(stateless):
    server = adcp_agent("memory://")
    app = app_of(server, enable_json_response=False, stateless=stateless)
    async with Rpc(app=app, token=ALICE) as rpc:
        responses = [await rpc.post(search())]
        await rpc.initialize()
        responses += [await rpc.post(search()), await rpc.post(wire.initialize())]
    await server.close()
    for response in responses:
        assert response.headers["content-type"] == "text/event-stream"
        assert "result" in messages_in(response)[0]


async def test_a_batch_is_answered_request_by_request(post):
    ping, call = request("ping"), search()
    answers = (await post([ping, notification("notifications/initialized"), call])).json()
    assert [answer["id"] for answer in answers] == [ping["id"], call["id"]]
    streamed = await post([search(token=1, before=1), request("nope")])
    assert steps(messages_in(streamed)) == [0, "result", -32601]
    assert (await post([notification("notifications/initialized")])).status_code == 202


@pytest.mark.parametrize(
    ("batch", "version"),
    [
        ([], "2025-03-26"),
        ([request("ping")] * 4, "2025-03-26"),
        ([wire.initialize()], "2025-03-26"),
        ([request("ping")], "2025-06-18"),
        ([request("ping")], MODERN),
    ],
)
async def test_a_batch_that_is_not_allowed_is_refused(post, batch, version):
    assert failure(await post(batch, {"mcp-protocol-version": version})) == (400, -32600)


async def test_modern_results_say_their_type_and_their_server(post):
    calls = [request("server/discover"), request("tools/list"), search()]
    discovery, listing, call = [(await post(*modern(each))).json()["result"] for each in calls]
    assert discovery["supportedVersions"][0] == MODERN
    assert (listing["ttlMs"], listing["cacheScope"]) == (0, "private")
    for result in (discovery, listing, call):
        assert result["resultType"] == "complete"
        assert result["_meta"]["io.modelcontextprotocol/serverInfo"]["name"] == "test-agent"


@pytest.mark.parametrize("header", ["mcp-protocol-version", "mcp-method", "mcp-name"])
async def test_modern_headers_must_mirror_the_body(post, header):
    body, headers = modern(search())
    assert failure(await post(body, headers, without=[header])) == (400, -32020)
    assert failure(await post(body, headers | {header: "2025-11-25"})) == (400, -32020)


async def test_a_mirrored_name_may_be_in_base64(post):
    body, headers = modern(search())
    wrapped = f"=?base64?{base64.b64encode(b'get_products').decode()}?="
    assert steps([(await post(body, headers | {"mcp-name": wrapped})).json()]) == ["result"]


async def test_modern_failures_have_their_own_statuses(post):
    assert failure(await post(*modern(request("ping")))) == (404, -32601)
    assert failure(await post(request("tools/list"), {"mcp-protocol-version": MODERN})) == (
        400,
        -32602,
    )
    later = {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    body, headers = modern(request("tools/list", {"_meta": later}))
    headers["mcp-protocol-version"] = "2099-01-01"
    assert failure(await post(body, headers)) == (400, -32022)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_byte_order_mark_is_named(encoding):
    async with serving() as url, Rpc() as rpc:
        headers = {"content-type": "application/json"}
        response = await rpc.http.post(f"{url}/mcp", content="{}".encode(encoding), headers=headers)
    assert response.status_code == 400
    assert "byte order mark" in response.json()["error"]["message"]
