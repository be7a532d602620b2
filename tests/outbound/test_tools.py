"""Calling another agent's tools, here those of a real server."""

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
