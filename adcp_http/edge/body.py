"""Reads the request body, up to a limit."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adcp_http.edge.options import EdgeOptions
from adcp_http.exchange import EXCHANGE, Exchange, Refusal


class BodyLimit:
    """Strangers get a smaller limit: parsed, a body can take forty times its size."""

    def __init__(self, app: ASGIApp, options: EdgeOptions, *, signatures_count: bool) -> None:
        self.app = app
        self._limit = options.body_size_limit
        self._anonymous_limit = min(self._limit, options.anonymous_body_size_limit)
        self._seconds = options.body_timeout_seconds
        self._signatures_count = signatures_count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        limit = self._limit if exchange.auth_info else self._limit_without_caller(exchange)
        declared = exchange.fields.get(b"content-length", b"")
        if declared.isdigit() and float(declared) > limit:  # int() refuses very long numbers
            raise self._too_large(float(declared))
        message = await receive()
        body = message.get("body", b"")
        if message.get("more_body") or message["type"] != "http.request":
            body = await self._read_in_time(message, receive, limit)
        if len(body) > limit:
            raise self._too_large(len(body))
        if not body and b"upgrade" in exchange.fields:
            _refuse_if_lost(exchange.fields)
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

    def _limit_without_caller(self, exchange: Exchange) -> int:
        """A signature covers the body, so it can be judged only after the body is read."""
        signed = self._signatures_count and b"signature" in exchange.fields
        return self._limit if signed else self._anonymous_limit

    async def _read_in_time(self, message: Message, receive: Receive, limit: int) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                return await self._read_rest(message, receive, limit)
        except TimeoutError:
            problem = f"The body took over {self._seconds:g} s (MCP_BODY_TIMEOUT_SECONDS)"
            raise Refusal(
                408, "bad_request", problem, headers=[(b"connection", b"close")]
            ) from None

    async def _read_rest(self, message: Message, receive: Receive, limit: int) -> bytes:
        body = bytearray()
        while message["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit:
                raise self._too_large(len(body))
            if not message.get("more_body"):
                return bytes(body)
            message = await receive()
        raise Refusal(400, "bad_request", "The connection closed before the body was complete")

    def _too_large(self, size: float) -> Refusal:
        if size <= self._limit:
            problem = f"A body over {self._anonymous_limit:,} bytes needs credentials"
            return Refusal(401, "auth_missing", f"{problem} (MCP_ANONYMOUS_BODY_SIZE_LIMIT)")
        return Refusal(
            413, "bad_request", f"The body is over {self._limit:,} bytes (MCP_BODY_SIZE_LIMIT)"
        )


def _refuse_if_lost(fields: dict[bytes, bytes]) -> None:
    """uvicorn's default parser drops the body of a request that offers an upgrade."""
    if fields.get(b"content-length", b"").strip(b"0") or b"transfer-encoding" in fields:
        problem = (
            "The server dropped the body because of the Upgrade header: send plain HTTP/1.1, or "
            "run the agent with adcp-http serve or uvicorn --http h11"
        )
        raise Refusal(400, "bad_request", problem, headers=[(b"connection", b"close")])
