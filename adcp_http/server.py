"""The server that a publisher builds: the AdCP core, with MCP in front of it."""

import asyncio
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from adcp_http.caller import AuthInfo
from adcp_http.core.server import AdcpCore
from adcp_http.jobs import Jobs
from adcp_http.jsontext import Json, decode, encode
from adcp_http.transports.jsonrpc import read_message, result_message
from adcp_http.transports.mcp import revisions
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.dispatch import Dispatcher
from adcp_http.transports.mcp.duplex import DuplexPeer, Link

if TYPE_CHECKING:
    from mcp.server.mcpserver import MCPServer

    from adcp_http.transports.mcp.sdk_link import Transport

log = logging.getLogger(__name__)

LOCAL = AuthInfo("local")


class AdcpServer(AdcpCore):
    """An AdCP agent. Register its tools with `@server.tool`, and serve it with `create_app`."""

    @cached_property
    def dispatcher(self) -> Dispatcher:
        """What every MCP transport hands its requests to."""
        return Dispatcher(self)

    @cached_property
    def mcp(self) -> "MCPServer[Any]":
        """Registers plain MCP tools, resources and prompts. First use imports the `mcp` SDK."""
        from adcp_http.transports.mcp.kernel import Kernel

        kernel = self.dispatcher.kernel = Kernel(self.dispatcher)
        return kernel.mcp

    @cached_property
    def _connections(self) -> Jobs:
        return Jobs()

    async def connect(self, transport: "Transport", auth_info: AuthInfo | None = None) -> None:
        """Takes over a transport of the `mcp` SDK, such as `stdio_server()`.

        Returns once serving. The caller is `local` unless `auth_info` names another.
        """
        from adcp_http.transports.mcp.sdk_link import sdk_link

        await self.connect_link(sdk_link(transport), auth_info)

    async def connect_link(self, link: Link, auth_info: AuthInfo | None = None) -> None:
        serving = asyncio.Event()
        peer = DuplexPeer(self.dispatcher, auth_info or LOCAL)
        connection = self._connections.spawn(peer.serve(link, serving))
        connection.add_done_callback(lambda _: serving.set())
        await serving.wait()
        if connection.done():
            connection.result()
        connection.add_done_callback(_log_failure)

    async def wait_closed(self) -> None:
        """Returns when every transport given to `connect` has ended."""
        await self._connections.finish()

    async def dispatch_test_request(
        self, request: Mapping[str, Any], auth_info: AuthInfo | None = None
    ) -> Json:
        """For tests: the MCP result of `{"method": …, "params": …}`, with no transport.

        `auth_info` is believed as given. Raises `RpcError` for an unknown method or tool.
        """
        message = read_message(decode(encode({"jsonrpc": "2.0", "id": 0, **request})))
        modern = revisions.is_modern(message, None)
        call = McpCall(message, revisions.MODERN if modern else revisions.HANDSHAKE[0], auth_info)
        result: Json = decode(result_message(0, await self.dispatcher.result(call)))["result"]
        return result

    async def close(self) -> None:
        """Ends the connections, and releases everything else."""
        self._connections.cancel()
        await self.wait_closed()
        if (kernel := self.dispatcher.kernel) is not None:
            kernel.changes.end_listening()
            kernel.changes.signals.stop()
        if self.dispatcher.sessions is not None:
            self.dispatcher.sessions.close()
        await super().close()


def _log_failure(connection: asyncio.Task[None]) -> None:
    if not connection.cancelled() and (error := connection.exception()):
        log.error("An MCP connection failed", exc_info=error)
