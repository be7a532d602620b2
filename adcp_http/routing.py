"""Sends a request that has passed the edge to its endpoint."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http import jsontext
from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.jsontext import Json


class Routes:
    """Looks our own endpoints up by exact path. The rest is for Starlette's router."""

    def __init__(self, endpoints: dict[str, ASGIApp], others: ASGIApp) -> None:
        self._endpoints = endpoints
        self._others = others

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return self._others(scope, receive, send)
        return self._endpoints.get(scope[EXCHANGE].path, self._others)(scope, receive, send)


def document(content: Callable[[Exchange], Awaitable[Json]]) -> ASGIApp:
    """An endpoint that answers GET with JSON."""

    async def encoded(exchange: Exchange) -> bytes:
        return jsontext.encode(await content(exchange))

    return page(encoded, "application/json")


def page(content: Callable[[Exchange], Awaitable[bytes]], media_type: str) -> ASGIApp:
    async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("GET", "HEAD"):
            raise Refusal(405, "bad_request", "Use GET", headers=[(b"allow", b"GET, HEAD")])
        await Response(await content(scope[EXCHANGE]), media_type=media_type)(scope, receive, send)

    return endpoint


async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return await send({"type": "websocket.close"})
    raise Refusal(404, "bad_request", "There is nothing at this path. MCP is at /mcp")
