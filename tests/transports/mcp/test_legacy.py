"""The HTTP+SSE transport of 2024-11-05."""

import asyncio

import pytest

from tests.support.rpc import Rpc, initialize, request, tool_call
from tests.transports.mcp.agent import ALICE, BOB, adcp_agent
from tests.transports.mcp.full_agent import full_agent
from tests.transports.mcp.serving import legacy_stream, search, serving, steps, two_workers

pytestmark = pytest.mark.usefixtures("no_errors_logged")


async def test_replies_arrive_on_the_stream_whichever_worker_takes_the_post(store_url):
    async with (
        two_workers(store_url, legacy_sse_enabled=True) as (a, b),
        Rpc(token=ALICE) as rpc,
        legacy_stream(rpc, a) as stream,
    ):
        assert (await stream.result(b, initialize("2024-11-05")))["protocolVersion"] == "2024-11-05"
        for url in (a, b):
            await stream.post(url, search(token=0, before=3))
            assert steps([await stream.next() for _ in range(4)]) == [0, 1, 2, "result"]


async def test_concurrent_posts_on_two_workers_are_each_answered_once(sqlite_url):
    async with (
        two_workers(sqlite_url, legacy_sse_enabled=True) as (a, b),
        serving(adcp_agent(sqlite_url), legacy_sse_enabled=True) as c,
        Rpc(token=ALICE) as rpc,
        legacy_stream(rpc, c) as stream,
    ):
        pings = [request("ping") for _ in range(30)]
        await asyncio.gather(*map(stream.post, [a, b] * 15, pings))
        answered = [(await stream.next())["id"] for _ in pings]
        assert sorted(answered) == [ping["id"] for ping in pings]
        assert await stream.result(a, request("ping")) == {}


async def test_the_answer_to_a_servers_request_may_go_to_either_worker(sqlite_url):
    async with (
        two_workers(sqlite_url, full_agent, legacy_sse_enabled=True) as (a, b),
        Rpc(token=ALICE) as rpc,
        legacy_stream(rpc, a) as stream,
    ):
        await stream.result(a, initialize("2025-06-18", {"elicitation": {}}))
        await stream.post(b, tool_call("greet"))
        answer = {"action": "accept", "content": {"name": "Ada"}}
        await stream.post(
            a, {"jsonrpc": "2.0", "id": (await stream.next())["id"], "result": answer}
        )
        assert (await stream.next())["result"]["content"][0]["text"] == "Hello, Ada"


@pytest.mark.parametrize("path", ["/sse", "/mcp"])
async def test_the_session_is_its_callers_and_ends_with_its_stream(path):
    async with (
        serving(legacy_sse_enabled=True) as url,
        Rpc(url, token=ALICE) as alice,
        Rpc(token=BOB) as bob,
        Rpc() as anyone,
    ):
        async with legacy_stream(alice, url, path) as stream:
            address, _, id = stream.endpoint.partition("?sessionId=")
            assert address == f"{path}/message"
            assert (await stream.post(url, search(), bob)).status_code == 404
            assert (await stream.post(url, search(), anyone)).status_code == 401
            assert (await alice.http.post(url + address, json=request("ping"))).status_code == 400
            as_streamable = await alice.http.post(
                f"{url}/mcp", json=request("ping"), headers=alice.headers | {"mcp-session-id": id}
            )
            assert as_streamable.status_code == 404
        async with asyncio.timeout(30):
            while (await stream.post(url, request("ping"))).status_code != 404:
                await asyncio.sleep(0.02)


async def test_a_stream_opened_without_credentials_carries_its_adopters_replies():
    async with (
        serving(legacy_sse_enabled=True, stateless=True) as url,
        Rpc() as browser,
        Rpc(token=ALICE) as alice,
        legacy_stream(browser, url) as stream,
    ):
        await stream.post(url, search(), alice)
        assert (await stream.next())["result"]["structuredContent"]["ext"]["caller"] == "alice"


async def test_it_is_off_by_default_and_says_how_to_turn_it_on():
    async with serving() as url, Rpc(token=ALICE) as rpc:
        response = await rpc.http.get(f"{url}/sse", headers=rpc.headers)
    assert response.status_code == 404
    assert "MCP_LEGACY_SSE_ENABLED" in response.text
