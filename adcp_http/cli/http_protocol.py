"""uvicorn's HTTP, with limits on a client's time and headers, and with upgrades declined."""

import asyncio
from contextvars import Context
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
LAST_REQUEST_SECONDS = 2
LOOKS = 4
"""A connection is looked at this often within its patience, so that a request needs no timer."""

_TOO_SLOW = b"408 Request Timeout", b"The request took too long to arrive (MCP_SLOW_CLIENT_SECONDS)"
_MALFORMED = "Invalid HTTP request received."
_TOO_LARGE = b"431 Request Header Fields Too Large", b"The headers are over 64 KiB"


class TimeoutProtocol(HttpToolsProtocol):
    def __init__(self, *, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._pause = patience / LOOKS
        self._reads = self._head_bytes = 0
        self._counted: object = None
        self._state: object = None
        self._looks_in_state = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._pause, self._look, context=Context())

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        # The read in which a head begins is not counted: it may end the previous body too.
        if self.scope is not self._counted:
            self._counted, self._head_bytes = self.scope, 0
        if self._head_bytes > MAX_HEAD_BYTES and self._in_head():
            self._refuse(*_TOO_LARGE)
            return
        self._head_bytes += len(data)
        if self.timeout_keep_alive_task is not None:
            self.timeout_keep_alive_task.cancel()
            self.timeout_keep_alive_task = None
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                data = self._decline_upgrade(data[offer.args[0] :])
            except httptools.HttpParserError:
                self.send_400_response(_MALFORMED)
                return

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_headers_complete(self)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_message_complete(self)

    def _decline_upgrade(self, rest: bytes) -> bytes:
        """The request again without its offer, since the parser stops short of the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.send_400_response(_MALFORMED)
            return b""
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        lines = b"".join(b"%b: %b\r\n" % line for line in self.headers if line[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, lines, rest)

    def shutdown(self) -> None:
        """uvicorn would close at once on a client that has only just connected or begun to send."""
        if self._in_head():
            self.retire(within=LAST_REQUEST_SECONDS)
            self.loop.call_later(LAST_REQUEST_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _look(self) -> None:
        self._timer = self.loop.call_later(self._pause, self._look)
        state = self._what_is_awaited()
        self._looks_in_state = self._looks_in_state + 1 if state == self._state else 0
        self._state = state
        if state is None or self._looks_in_state < LOOKS:
            return
        if self.transport.get_write_buffer_size():
            self.transport.abort()
        else:
            self._refuse(*_TOO_SLOW)

    def _what_is_awaited(self) -> object:
        """What the client owes us, if anything. It compares equal until they make progress."""
        cycle = self.cycle
        if unread := self.transport.get_write_buffer_size():
            return "reading", cycle, unread
        if self.timeout_keep_alive_task is not None or self.pipeline:
            return None
        if cycle is None or cycle.response_complete:
            return "head", cycle
        # The middleware limits the time of a whole body, but only from its first byte on.
        return ("body", self._reads) if cycle.more_body and not self.flow.read_paused else None

    def _in_head(self) -> bool:
        """A request gets its scope with its first byte, and its cycle after its last header."""
        return self.cycle is None or self.cycle.scope is not self.scope

    def _refuse(self, status: bytes, reason: bytes) -> None:
        cycle = self.cycle
        in_reply = cycle is not None and cycle.response_started and not cycle.response_complete
        if not in_reply and not self.transport.is_closing():
            self.transport.write(
                b"HTTP/1.1 %b\r\ncontent-type: text/plain\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b" % (status, len(reason), reason)
            )
        self.transport.close()
