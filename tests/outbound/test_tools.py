"""Calling another agent's tools, here those of a real server."""

import asyncio
import re
from contextlib import nullcontext

import httpx2
import pytest

from adcp_http import AdcpError, AdcpServer, HttpTransportOptions, create_app
from adcp_http.outbound.client import OutboundClient
from adcp_http.outbound.guard import Unreachable
from adcp_http.outbound.options import OutboundOptions
from adcp_http.outbound.tools import Refused, RemoteAgent


class InProcess(httpx2.ASGITransport):
    async def handle_async_request(self, request):
        request.url = request.url.copy_with(raw_path=request.extensions["target"])
        return await super().handle_async_request(request)


async def test_a_tool_is_called_and_its_errors_are_told_apart():
    server = AdcpServer("lists", "1", store="memory://")

    @server.tool
    async def get_property_list(request, ctx):
        if request["list_id"] != "mine":
            raise AdcpError(request["list_id"], "No")
        return {"list": {"list_id": "mine", "name": ctx.auth_info.principal}}

    app = create_app(server, HttpTransportOptions(auth_tokens="ann:ann-token"))
    options = OutboundOptions(outbound_loopback_only=True)
    client = OutboundClient(options, transport=InProcess(app))

    async def get(list_id, token="ann-token"):
        async with RemoteAgent(client, "http://localhost", token) as agent:
            return await agent.call("get_property_list", {"list_id": list_id})

    assert (await get("mine"))["list"]["name"] == "ann"
    with pytest.raises(Refused, match="REFERENCE_NOT_FOUND"):
        await get("REFERENCE_NOT_FOUND")
    with pytest.raises(Refused, match="401"):
        await get("mine", "wrong")
    with pytest.raises(Unreachable, match="RATE_LIMITED"):
        await get("RATE_LIMITED")
    await server.close()


@pytest.mark.parametrize("fails_at", [None, 1, 3])
async def test_a_conversation_has_one_connection_and_closes_it(fails_at):
    requests_by_connection, closed = [], asyncio.Event()

    async def answer(reader, writer):
        requests_by_connection.append(0)
        while head := await reader.readline():
            head += await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1]))
            requests_by_connection[-1] += 1
            status = 503 if requests_by_connection[-1] == fails_at else 200
            id = (re.search(rb'"id":(\d+)', body) or b"00")[1]
            reply = b'{"id":%d,"result":{"structuredContent":{"a":1}}}' % int(id)
            writer.write(b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n" % (status, len(reply)))
            writer.write(reply)
        writer.close()
        closed.set()

    client = OutboundClient(OutboundOptions(outbound_loopback_only=True))
    async with await asyncio.start_server(answer, "127.0.0.1") as peer:
        url = f"http://127.0.0.1:{peer.sockets[0].getsockname()[1]}/mcp"
        with pytest.raises(Unreachable, match="503") if fails_at else nullcontext():
            async with RemoteAgent(client, url, None) as agent:
                assert [await agent.call("tool", {}) for _ in range(2)] == [{"a": 1}] * 2
        await asyncio.wait_for(closed.wait(), 60)
    assert requests_by_connection == [fails_at or 4]
