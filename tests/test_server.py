"""What `AdcpServer` adds to the core: `connect`, `dispatch_test_request` and `close`."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import anyio
import pytest
from mcp import Client
from mcp.shared.memory import create_client_server_memory_streams
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from adcp_http import AuthInfo
from adcp_http.transports.jsonrpc import RpcError
from tests.support.rpc import initialize, notification, request, tool_call
from tests.support.samples import products_request
from tests.transports.mcp.agent import Gate
from tests.transports.mcp.full_agent import full_agent
from tests.transports.mcp.serving import search, steps


@pytest.fixture
async def server():
    server = full_agent("memory://")
    yield server
    await server.close()


class Line:
    """The client's end of an in-memory transport."""

    def __init__(self, incoming, outgoing):
        self.incoming, self.outgoing = incoming, outgoing

    async def send(self, message):
        await self.outgoing.send(SessionMessage(jsonrpc_message_adapter.validate_python(message)))

    async def receive(self):
        return (await self.incoming.receive()).message.model_dump(by_alias=True, exclude_unset=True)


@asynccontextmanager
async def line_to(server):
    async with create_client_server_memory_streams() as (ours, theirs):
        await server.connect(nullcontext(theirs))
        yield Line(*ours)


async def test_a_test_request_returns_the_wire_result(server):
    call = {"method": "tools/call", "params": search()["params"]}
    result = await server.dispatch_test_request(call, AuthInfo("tester"))
    assert result["structuredContent"]["ext"]["caller"] == "tester"
    listed = await server.dispatch_test_request({"method": "tools/list"})
    assert {"get_products", "whoami"} <= {tool["name"] for tool in listed["tools"]}
    read = {"method": "resources/read", "params": {"uri": "rates://audio"}}
    assert (await server.dispatch_test_request(read))["contents"][0]["text"] == "audio: 12 USD"


async def test_a_test_request_without_arguments_fails_validation(server):
    call = {"method": "tools/call", "params": {"name": "create_media_buy"}}
    result = await server.dispatch_test_request(call, AuthInfo("tester"))
    assert result["structuredContent"]["adcp_error"]["code"] == "VALIDATION_ERROR"


@pytest.mark.parametrize(
    ("call", "named"), [(request("nope/nope"), "Method not found"), (tool_call("nope"), "'nope'")]
)
async def test_a_test_request_for_what_is_not_registered_raises(server, call, named):
    with pytest.raises(RpcError, match=named):
        await server.dispatch_test_request(call)


@pytest.mark.parametrize(("auth_info", "caller"), [(None, "local"), (AuthInfo("carol"), "carol")])
@pytest.mark.parametrize("era", ["auto", "legacy"])
async def test_a_connection_has_one_caller(server, era, auth_info, caller):
    async with create_client_server_memory_streams() as (ours, theirs):
        await server.connect(nullcontext(theirs), auth_info)
        async with Client(nullcontext(ours), mode=era) as client:
            found = await client.call_tool("get_products", products_request())
            assert found.structured_content["ext"]["caller"] == caller
            assert (await client.call_tool("whoami")).content[0].text == caller


async def test_calls_on_a_connection_run_side_by_side_and_can_be_cancelled(server, tmp_path):
    gate = Gate(tmp_path / "gate")
    async with line_to(server) as line:
        await line.send(held := search(gate=gate))
        await gate.reached("waiting")
        await line.send(notification("notifications/cancelled", {"requestId": held["id"]}))
        await gate.reached("cancelled")
        await line.send(ping := request("ping"))
        assert await line.receive() == {"jsonrpc": "2.0", "id": ping["id"], "result": {}}


async def test_a_connection_hears_of_what_it_subscribes_to(server):
    async with line_to(server) as line:
        for message in (initialize(), request("resources/subscribe", {"uri": "rates://b"})):
            await line.send(message)
            assert "result" in await line.receive()
        await server.dispatch_test_request(
            tool_call("change", {"uris": ["rates://a", "rates://b"]})
        )
        assert (await line.receive())["params"] == {"uri": "rates://b"}


async def test_a_client_that_has_finished_writing_still_gets_its_answers(server):
    async with line_to(server) as line:
        await line.send(search(sleep=0.05))
        await line.outgoing.aclose()
        assert steps([await line.receive()]) == ["result"]
        await server.wait_closed()


async def test_close_ends_connections_and_their_calls(server, tmp_path):
    gate = Gate(tmp_path / "gate")
    async with line_to(server) as line:
        await line.send(search(gate=gate))
        await gate.reached("waiting")
        await server.close()
        await gate.reached("cancelled")
        with pytest.raises(anyio.EndOfStream):
            await line.receive()


async def test_a_transport_that_cannot_open_fails_connect(server):
    @asynccontextmanager
    async def broken():
        await asyncio.sleep(0)
        raise OSError("no such pipe")
        yield

    with pytest.raises(OSError, match="no such pipe"):
        await server.connect(broken())
