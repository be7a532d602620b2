"""How a handler of `server.mcp` reaches its client: the SDK's `DispatchContext`."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any, get_args

import anyio
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError, NoBackChannelError
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from mcp_types import REQUEST_TIMEOUT, ErrorData, LoggingLevel

from adcp_http.jsontext import Json
from adcp_http.transports.jsonrpc import request_message
from adcp_http.transports.mcp.call import Channel, McpCall, Peer
from adcp_http.transports.mcp.revisions import MODERN

LOG_LEVELS: tuple[str, ...] = get_args(LoggingLevel)
Params = Mapping[str, Any] | None


class Outbound:
    """Sends on one channel. Requests also need a `peer`, to which the answer comes."""

    def __init__(self, channel: Channel | None, peer: Peer | None, log_level: str) -> None:
        self._channel = channel
        self._peer = peer
        self._muted = LOG_LEVELS[: LOG_LEVELS.index(log_level)]

    @property
    def can_send_request(self) -> bool:
        return self._peer is not None and self._channel is not None and self._channel.reaches_client

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        muted = method == "notifications/message" and params and params["level"] in self._muted
        if self._channel is not None and not muted:
            await self._channel.send(request_message(method, params))

    async def send_raw_request(
        self, method: str, params: Params, opts: CallOptions | None = None
    ) -> Json:
        if self._peer is None or self._channel is None or not self._channel.reaches_client:
            raise NoBackChannelError(method)
        id = secrets.token_hex(12)
        try:
            async with asyncio.timeout((opts or {}).get("timeout")):
                response = await self._peer.ask(
                    self._channel, id, request_message(method, params, id)
                )
        except TimeoutError:
            await self.notify("notifications/cancelled", {"requestId": id})
            raise MCPError(REQUEST_TIMEOUT, f"The client did not answer {method}") from None
        if "error" in response:
            raise MCPError.from_error_data(ErrorData.model_validate(response["error"]))
        result: Json = response["result"]
        return result


class RequestContext(Outbound):
    def __init__(self, call: McpCall, log_level: str) -> None:
        super().__init__(call.channel, None if call.version == MODERN else call.peer, log_level)
        self.request_id = call.id
        self.progress_token = call.progress_token
        self.progress = call.progress
        self.cancel_requested = anyio.Event()
        self.message_metadata = ServerMessageMetadata(
            request_context=call, close_sse_stream=call.pause_stream
        )
        self.transport = TransportContext(
            kind="streamable-http" if call.http else "stream",
            can_send_request=self.can_send_request,
            headers=call.headers,
        )
