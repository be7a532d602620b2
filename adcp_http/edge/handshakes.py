"""Lets the guards, which speak HTTP, judge the handshake of a WebSocket."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange


class HandshakeScheme:
    """A page's origin is `http` or `https`, while the route still expects `ws` or `wss`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        secure = exchange.scheme in ("https", "wss")
        exchange.scheme, scope["scheme"] = ("https", "wss") if secure else ("http", "ws")
        return self.app(scope, receive, send)


def as_denial(scope: Scope, send: Send) -> Send:
    """Sends an HTTP reply in answer to a handshake. A server that cannot do so answers 403."""

    async def deny(message: Message) -> None:
        if "websocket.http.response" in (scope.get("extensions") or {}):
            await send({**message, "type": f"websocket.{message['type']}"})
        elif message["type"] == "http.response.start":
            await send({"type": "websocket.close"})

    return deny
