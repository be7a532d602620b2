"""The HTTP routes of MCP."""

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import Exchange, Refusal
from adcp_http.transports.jsonrpc import Handler, not_allowed, route
from adcp_http.transports.mcp.dispatch import Dispatcher
from adcp_http.transports.mcp.legacy import LegacySse
from adcp_http.transports.mcp.revisions import MODERN
from adcp_http.transports.mcp.sessions.manager import Sessions
from adcp_http.transports.mcp.streamable import SESSION_HEADER, VERSION_HEADER, StreamableHttp
from adcp_http.transports.options import TransportOptions
from adcp_http.transports.sse import Streams


async def _legacy_is_off(scope: Scope, receive: Receive, send: Send) -> None:
    problem = "Legacy SSE is off: use Streamable HTTP at /mcp, or set MCP_LEGACY_SSE_ENABLED"
    raise Refusal(404, "bad_request", problem)


class McpEndpoints:
    def __init__(
        self, dispatcher: Dispatcher, options: TransportOptions, *, serverless: bool = False
    ) -> None:
        """A `serverless` host sends a reply only once it has ended, so nobody can listen."""
        dispatcher.can_listen = not serverless
        self.streams = Streams(options)
        self.sessions = dispatcher.sessions = Sessions(dispatcher.runtime, self.streams)
        self._options = options
        self._streamable = StreamableHttp(dispatcher, self.sessions, self.streams)
        self._legacy = LegacySse(dispatcher, self.sessions, self.streams)

        handlers: dict[str, Handler] = {"POST": self._streamable.post}
        if not options.stateless:
            handlers["DELETE"] = self._delete
        if not (options.stateless or serverless):
            handlers["GET"] = self._get
        history = dispatcher.runtime.history
        messages = route({"POST": self._legacy.post}, history)
        stream = route({"GET": self._legacy.get}, history)
        legacy = {"/sse": stream, "/sse/message": messages, "/mcp/message": messages}
        if serverless or not options.legacy_sse_enabled:
            legacy = dict.fromkeys(legacy, _legacy_is_off)
        self.routes: dict[str, ASGIApp] = {"/mcp": route(handlers, history), **legacy}

    def drain(self) -> None:
        """Shutdown has begun: ends the listening streams, and lets replies finish."""
        self.streams.drain()

    async def close(self) -> None:
        self.streams.drain()
        await self.streams.ticker.close()
        self.sessions.close()
        self.streams.draining = False

    async def _get(self, http: Exchange, receive: Receive, send: Send) -> None:
        _refuse_if_modern(http)
        streamable = SESSION_HEADER in http.fields or VERSION_HEADER in http.fields
        if self._options.legacy_sse_enabled and not streamable:
            await self._legacy.get(http, receive, send)
        else:
            await self._streamable.get(http, receive, send)

    async def _delete(self, http: Exchange, receive: Receive, send: Send) -> None:
        _refuse_if_modern(http)
        await self._streamable.delete(http, receive, send)


def _refuse_if_modern(http: Exchange) -> None:
    if http.fields.get(VERSION_HEADER) == MODERN.encode():
        raise not_allowed("POST")
