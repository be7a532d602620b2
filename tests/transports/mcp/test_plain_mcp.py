"""Tools, resources and prompts of `server.mcp`, on two workers in strict turn."""

import asyncio
import json

import pytest

from adcp_http import AdcpError, AdcpServer, AuthInfo
from tests.support.rpc import Rpc, messages, messages_in, request, tool_call
from tests.transports.mcp.agent import ALICE, BOB
from tests.transports.mcp.full_agent import full_agent
from tests.transports.mcp.serving import rest_of, search, serving, two_workers


@pytest.fixture
async def urls(sqlite_url):
    async with two_workers(sqlite_url, full_agent) as urls:
        yield urls


@pytest.fixture
async def rpc(urls):
    async with Rpc(*urls, token=ALICE) as rpc:
        yield rpc


def answer_to(question, result):
    return {"jsonrpc": "2.0", "id": question["id"], "result": result}


def text_of(result):
    return result["content"][0]["text"]


@pytest.mark.parametrize("in_session", [False, True])
async def test_they_are_served_beside_the_adcp_tools(rpc, in_session):
    offer = await (rpc.initialize() if in_session else rpc.result(request("server/discover")))
    assert {"tools", "resources", "prompts", "completions", "logging"} <= offer[
        "capabilities"
    ].keys()
    listed = {tool["name"] for tool in (await rpc.result(request("tools/list")))["tools"]}
    assert {"get_products", "whoami"} <= listed
    assert await rpc.call("whoami") == {"result": "alice"}
    read = await rpc.result(request("resources/read", {"uri": "rates://video"}))
    assert read["contents"][0]["text"] == "video: 12 USD"
    pitch = await rpc.result(request("prompts/get", {"name": "pitch", "arguments": {"brand": "X"}}))
    assert pitch["messages"][0]["content"]["text"] == "Pitch to X"
    partial = {
        "ref": {"type": "ref/prompt", "name": "pitch"},
        "argument": {"name": "brand", "value": "Ac"},
    }
    completed = await rpc.result(request("completion/complete", partial))
    assert completed["completion"]["values"] == ["Acme"]


async def test_they_need_credentials(urls):
    async with Rpc(*urls) as anyone:
        for call in (tool_call("whoami"), request("prompts/list"), request("resources/list")):
            assert (await anyone.post(call)).status_code == 401


async def test_an_exception_reaches_the_log_and_not_the_caller(rpc, caplog):
    for call in (
        tool_call("crash"),
        request("resources/read", {"uri": "rates://crash"}),
        request("prompts/get", {"name": "pitch", "arguments": {"brand": "crash"}}),
    ):
        caplog.clear()
        response = await rpc.post(call)
        assert "error" in response.json() or response.json()["result"]["isError"]
        assert "marker-42" not in response.text and "marker-42" in caplog.text


async def test_an_adcp_error_reaches_the_caller_of_a_plain_tool(caplog):
    server = AdcpServer("acme", "1", store="memory://")

    @server.mcp.tool()
    def quote() -> int:
        raise AdcpError("BUDGET_TOO_LOW", "The minimum is 500")

    call = {"method": "tools/call", "params": {"name": "quote"}}
    result = await server.dispatch_test_request(call, AuthInfo("buyer"))
    await server.close()
    assert result["isError"] and "Traceback" not in caplog.text
    assert json.loads(text_of(result))["adcp_error"] == {
        "code": "BUDGET_TOO_LOW",
        "message": "The minimum is 500",
        "recovery": "correctable",
    }


async def test_a_servers_request_is_answered_at_another_worker_by_its_client_only(store_url):
    async with (
        two_workers(store_url, full_agent) as (a, b),
        Rpc(b, token=ALICE) as rpc,
        Rpc(b, token=BOB) as bob,
    ):
        await rpc.initialize(capabilities={"elicitation": {}}), await bob.initialize()
        async with rpc.stream(tool_call("greet"), url=a) as response:
            stream = messages(response)
            question = await anext(stream)
            for client, name in ((bob, "Bob"), (rpc, "Ada")):
                answer = answer_to(question, {"action": "accept", "content": {"name": name}})
                assert (await client.post(answer)).status_code == 202
            assert text_of((await anext(stream))["result"]) == "Hello, Ada"


async def test_a_request_outside_a_call_waits_for_the_get_stream(rpc, urls):
    await rpc.initialize(capabilities={"roots": {}})
    call = asyncio.create_task(rpc.result(tool_call("roots_outside_the_request"), url=urls[0]))
    await asyncio.sleep(0.1)
    async with rpc.stream(url=urls[1]) as response:
        question = await anext(messages(response))
    await rpc.post(answer_to(question, {"roots": [{"uri": "file:///briefs"}]}))
    assert text_of(await call) == "file:///briefs"


async def test_without_a_session_a_handler_cannot_wait_for_the_client():
    async with (
        serving(full_agent("memory://"), stateless=True) as url,
        Rpc(url, token=ALICE) as rpc,
    ):
        offer = await rpc.initialize(capabilities={"elicitation": {}})
        assert offer["capabilities"]["resources"] == {"subscribe": False, "listChanged": False}
        assert (
            "elicitation/create" in (await rpc.post(tool_call("greet"))).json()["error"]["message"]
        )
        subscribe = await rpc.post(request("resources/subscribe", {"uri": "rates://a"}))
        assert subscribe.json()["error"]["code"] == -32601


async def test_request_state_is_good_on_any_worker_for_its_caller_only(rpc, urls):
    state = (await rpc.result(tool_call("two_rounds")))["requestState"]
    again = request("tools/call", {"name": "two_rounds", "requestState": state})
    assert text_of(await rpc.result(again)) == "from round one"
    async with Rpc(*urls, token=BOB) as bob:
        assert (await bob.post(again)).json()["error"]["code"] == -32602


async def test_the_log_level_holds_on_every_worker(rpc):
    async def logged():
        return [
            each["params"]["data"]
            for each in messages_in(await rpc.post(tool_call("chatter")))[:-1]
        ]

    assert await logged() == []
    await rpc.initialize()
    assert await logged() == ["quiet", "loud"]
    await rpc.result(request("logging/setLevel", {"level": "warning"}))
    assert [await logged(), await logged()] == [["loud"], ["loud"]]


async def test_a_session_hears_of_what_it_subscribes_to_and_of_list_changes(rpc, urls):
    await rpc.initialize()
    for method, uri in (("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")):
        await rpc.result(request(f"resources/{method}", {"uri": f"rates://{uri}"}))
    async with rpc.stream(url=urls[0]) as response, Rpc(urls[1], token=BOB) as bob:
        await bob.call("change", {"uris": ["rates://a", "rates://b", "rates://c"]})
        await bob.call("change_tools")
        await rpc.result(request("ping"))
        stream = messages(response)
        assert (await anext(stream))["params"] == {"uri": "rates://b"}
        assert (await anext(stream))["method"] == "notifications/tools/list_changed"
    async with rpc.stream() as response:
        await rpc.delete()
        assert await rest_of(response) == [], "a new stream repeats nothing"


async def test_a_listen_stream_hears_of_changes_on_another_worker(rpc, urls):
    wanted = {"notifications": {"resourceSubscriptions": ["rates://b"]}}
    async with rpc.stream(request("subscriptions/listen", wanted), url=urls[0]) as response:
        stream = messages(response)
        assert (await anext(stream))["method"] == "notifications/subscriptions/acknowledged"
        await rpc.call("change", {"uris": ["rates://a", "rates://b"]}, url=urls[1])
        assert (await anext(stream))["params"]["uri"] == "rates://b"


async def test_subscriptions_are_limited(rpc):
    await rpc.initialize()
    for number in range(100):
        await rpc.result(request("resources/subscribe", {"uri": f"rates://{number}"}))
    refused = await rpc.post(request("resources/subscribe", {"uri": "rates://more"}))
    assert "100 URIs" in refused.json()["error"]["message"]


async def test_a_plain_tool_is_not_run_for_a_post_that_the_proxy_sent_again(rpc):
    resent = {"x-resent": "1"}
    refused = await rpc.post(tool_call("whoami"), headers=resent)
    assert "may already have run" in refused.json()["error"]["message"]
    assert (await rpc.result(search(), headers=resent))["isError"] is False
