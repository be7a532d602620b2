"""Reads the request body, up to a limit."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.middleware.options import SecurityOptions

CheckSignature = Callable[[Scope], Awaitable[None]]
"""Raises `Refusal` unless a known key signed the request's headers."""

_CLOSE = [(b"connection", b"close")]


class Upload:
    """A body that is arriving in pieces."""

    def __init__(self, sender: str | None, deadline: asyncio.Timeout) -> None:
        self.sender = sender
        self.deadline = deadline
        self.body = bytearray()
        self.dropped = False


class Uploads:
    """The memory that unfinished bodies share.

    When it runs out, the sender who holds the most loses its oldest body. All strangers count as
    one sender, so bodies that never end keep no buyer out.
    """

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._held: Counter[str | None] = Counter()
        self._by_sender: dict[str | None, dict[Upload, None]] = {}

    def extend(self, upload: Upload, chunk: bytes) -> None:
        if not chunk or upload.dropped:
            return
        upload.body += chunk
        self._by_sender.setdefault(upload.sender, {})[upload] = None
        self._held[upload.sender] += len(chunk)
        self._room -= len(chunk)
        while self._room < 0:
            [(sender, _)] = self._held.most_common(1)
            oldest = next(iter(self._by_sender[sender]))
            oldest.dropped = True
            self.release(oldest)
            if not oldest.deadline.expired():
                oldest.deadline.reschedule(0)

    def release(self, upload: Upload) -> None:
        if size := len(upload.body):
            upload.body.clear()
            self._room += size
            self._held[upload.sender] -= size
            del self._by_sender[upload.sender][upload]
            if not self._held[upload.sender]:
                del self._held[upload.sender], self._by_sender[upload.sender]


class BodyLimit:
    """Strangers get a smaller limit: parsed, a body can take forty times its size."""

    def __init__(
        self, app: ASGIApp, options: SecurityOptions, check_signature: CheckSignature | None
    ) -> None:
        self.app = app
        self._limit = options.body_size_limit
        self._anonymous_limit = min(self._limit, options.anonymous_body_size_limit)
        self._seconds = options.body_timeout_seconds
        self._check_signature = check_signature
        self._uploads = Uploads(max(options.body_memory_limit, self._limit))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        declared = exchange.fields.get(b"content-length", b"")
        limit = self._limit if exchange.auth_info else await self._stranger_limit(scope, declared)
        if declared.isdigit() and float(declared) > limit:  # int() refuses very long numbers
            raise self._too_large(float(declared))
        message = await receive()
        body = message.get("body", b"")
        if message.get("more_body") or message["type"] != "http.request":
            # Handed over in a list, so that nothing here keeps the first piece alive uncounted.
            first = [message]
            del message, body
            body = await self._read_in_time(exchange, first, receive, limit)
        if len(body) > limit:
            raise self._too_large(len(body))
        if not body and b"upgrade" in exchange.fields:
            _refuse_if_lost(exchange.fields)
        exchange.body = body
        unread = True

        async def receive_again() -> Message:
            """Ordinary routes inside the middleware still read the body the ASGI way."""
            nonlocal unread
            if unread:
                unread = False
                return {"type": "http.request", "body": body, "more_body": False}
            return await receive()

        await self.app(scope, receive_again, send)

    async def _stranger_limit(self, scope: Scope, declared: bytes) -> int:
        """A signature covers the body's digest, so a forged one shows before the body is read."""
        fields = scope[EXCHANGE].fields
        is_small = declared.isdigit() and float(declared) <= self._anonymous_limit
        if is_small or self._check_signature is None or b"signature" not in fields:
            return self._anonymous_limit
        if declared or scope["method"] == "POST" or b"transfer-encoding" in fields:
            await self._check_signature(scope)
            return self._limit
        return self._anonymous_limit

    async def _read_in_time(
        self, exchange: Exchange, first: list[Message], receive: Receive, limit: int
    ) -> bytes:
        caller = exchange.auth_info
        upload = Upload(caller.principal if caller else None, asyncio.timeout(self._seconds))
        try:
            with suppress(TimeoutError):
                async with upload.deadline:
                    while self._take(upload, first.pop() if first else await receive(), limit):
                        pass
                    if not upload.dropped:
                        return bytes(upload.body)
        finally:
            self._uploads.release(upload)
        if upload.dropped:
            problem = "Too many bodies are arriving at once (MCP_BODY_MEMORY_LIMIT): send it again"
            raise Refusal(503, "unavailable", problem, retry_after=1, headers=_CLOSE)
        problem = f"The body took over {self._seconds:g} s (MCP_BODY_TIMEOUT_SECONDS)"
        raise Refusal(408, "bad_request", problem, headers=_CLOSE)

    def _take(self, upload: Upload, message: Message, limit: int) -> bool:
        """Adds a piece, and says whether to wait for another."""
        if message["type"] != "http.request":
            raise Refusal(400, "bad_request", "The connection closed before the body was complete")
        chunk = message.get("body", b"")
        if (size := len(upload.body) + len(chunk)) > limit:
            raise self._too_large(size)
        self._uploads.extend(upload, chunk)
        return bool(message.get("more_body")) and not upload.dropped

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
        raise Refusal(400, "bad_request", problem, headers=_CLOSE)
