"""Reads the request body, up to a limit."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Refusal


class BodyLimit:
    def __init__(self, app: ASGIApp, limit: int, seconds: float) -> None:
        self.app = app
        self._limit = limit
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        declared = exchange.fields.get(b"content-length", b"")
        if declared.isdigit() and float(declared) > self._limit:  # int() refuses very long numbers
            raise self._too_large()
        message = await receive()
        body = message.get("body", b"")
        if message.get("more_body") or message["type"] != "http.request":
            body = await self._read_in_time(message, receive)
        if len(body) > self._limit:
            raise self._too_large()
        exchange.body = body
        unread = True

        async def receive_again() -> Message:
            """Ordinary routes inside the edge still read the body the ASGI way."""
            nonlocal unread
            if unread:
                unread = False
                return {"type": "http.request", "body": body, "more_body": False}
            return await receive()

        await self.app(scope, receive_again, send)

    async def _read_in_time(self, message: Message, receive: Receive) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                return await self._read_rest(message, receive)
        except TimeoutError:
            problem = f"The body took over {self._seconds:g} s (MCP_BODY_TIMEOUT_SECONDS)"
            raise Refusal(
                408, "bad_request", problem, headers=[(b"connection", b"close")]
            ) from None

    async def _read_rest(self, message: Message, receive: Receive) -> bytes:
        body = bytearray()
        while message["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._limit:
                raise self._too_large()
            if not message.get("more_body"):
                return bytes(body)
            message = await receive()
        raise Refusal(400, "bad_request", "The connection closed before the body was complete")

    def _too_large(self) -> Refusal:
        return Refusal(
            413, "bad_request", f"The body is over {self._limit:,} bytes (MCP_BODY_SIZE_LIMIT)"
        )
