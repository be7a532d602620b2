"""Sends a request that has passed the edge to its endpoint."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
        exchange: Exchange = scope[EXCHANGE]
        if endpoint := self._endpoints.get(exchange.path):
            return endpoint(scope, receive, send)
        return self._others(scope, _starting_with(exchange.body, receive), send)


def document(content: Callable[[Exchange], Awaitable[Json]]) -> ASGIApp:
    """An endpoint that answers GET with JSON."""

    async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("GET", "HEAD"):
            raise Refusal(405, "bad_request", "Use GET", headers=[(b"allow", b"GET, HEAD")])
        body = jsontext.encode(await content(scope[EXCHANGE]))
        await Response(body, media_type="application/json")(scope, receive, send)

    return endpoint


async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return await send({"type": "websocket.close"})
    raise Refusal(404, "bad_request", "There is nothing at this path. MCP is at /mcp")


def _starting_with(body: bytes, receive: Receive) -> Receive:
    """The edge has already read the body, so it is handed over again."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return pending.pop() if pending else await receive()

    return receive_again
