"""Ends a WebSocket or an event stream of the user's when its caller's credentials expire."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from adcp_http.caller import AuthInfo, on_expiry

_CLOSE = {"type": "websocket.close", "code": 1008, "reason": "The credentials have expired"}
_END = {"type": "http.response.body", "body": b""}


async def serve_until_expiry(
    app: ASGIApp, caller: AuthInfo, scope: Scope, receive: Receive, send: Send
) -> None:
    """To the app, it is as if the client had left. Any other reply goes out whole."""
    if caller.expires_at is None and caller.grant is None:
        return await app(scope, receive, send)
    stream = _Stream(caller, receive, send)
    try:
        with on_expiry(caller, stream.expire):
            await app(scope, stream.receive, stream.send)
    except (OSError, ClientDisconnect, WebSocketDisconnect, ExceptionGroup):
        if stream.ending is None:
            raise
    finally:
        if stream.ending is not None:
            await stream.ending


class _Stream:
    def __init__(self, caller: AuthInfo, receive: Receive, send: Send) -> None:
        self.ending: asyncio.Task[None] | None = None
        self._caller = caller
        self._receive = receive
        self._send = send
        self._last: Message | None = None
        """What would end the stream, while one is open."""

    async def receive(self) -> Message:
        message = await self._receive()
        if self.ending is not None and message["type"] == "websocket.receive":
            return {**_CLOSE, "type": "websocket.disconnect"}
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        is_last = kind == _CLOSE["type"] or (kind == _END["type"] and not message.get("more_body"))
        if self.ending is not None:
            if is_last:
                return
            raise ConnectionAbortedError(_CLOSE["reason"])
        if is_last:
            self._last = None
        await self._send(message)
        if kind == "websocket.accept" or (kind == "http.response.start" and _has_events(message)):
            self._last = _CLOSE if kind == "websocket.accept" else _END
            if self._caller.expired:
                self.expire()

    def expire(self) -> None:
        if self._last is not None and self.ending is None:
            self.ending = asyncio.create_task(self._end(self._last))

    async def _end(self, last: Message) -> None:
        with suppress(OSError, RuntimeError):  # The client may have left already.
            await self._send({**last})


def _has_events(start: Message) -> bool:
    fields: dict[bytes, bytes] = dict(start.get("headers", ()))
    return fields.get(b"content-type", b"").startswith(b"text/event-stream")
