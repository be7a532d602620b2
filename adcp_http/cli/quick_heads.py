"""Writes the head of an ordinary reply in one pass, and sends it with the body.

uvicorn checks and formats headers one by one, and gives the head a system call of its own. With
the twenty headers that the edge adds, that is a fifth of a small call. Anything out of the
ordinary is still left to uvicorn.
"""

from collections.abc import Awaitable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

_STATUS_LINES = {200: b"HTTP/1.1 200 OK\r\n", 202: b"HTTP/1.1 202 Accepted\r\n"}
_PRINTABLE = bytes(range(0x20, 0x7F))
_WORTH_JOINING = 128 * 1024
"""Copying a longer body would cost more than a second system call."""


class QuickHeads:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        cycle = getattr(send, "__self__", None)
        if type(cycle) is RequestResponseCycle and scope["method"] == "POST":
            send = _Writer(cycle).send
        return self._app(scope, receive, send)


class _Writer:
    __slots__ = ("_cycle", "_waiting")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._waiting = b""

    async def send(self, message: Any) -> None:
        if head := self._waiting:
            self._waiting = b""
            message = message | {"body": head + message.get("body", b"")}
        elif not self._cycle.response_started and self._start(message):
            return
        await self._cycle.send(message)

    def _start(self, message: Message) -> bool:
        """Starts the reply as uvicorn would, if it is an ordinary one."""
        cycle, status_line = self._cycle, _STATUS_LINES.get(message.get("status", 0))
        if status_line is None or cycle.disconnected or not cycle.keep_alive:
            return False
        headers = [*cycle.default_headers, *message.get("headers", ())]
        fields = dict(headers)
        lines = b"\r\n".join(map(b": ".join, headers))
        if (
            lines.translate(None, _PRINTABLE) != b"\r\n" * (len(headers) - 1)
            or not b"".join(fields).islower()
            or b"connection" in fields
            or b"transfer-encoding" in fields
        ):
            return False

        cycle.response_started, cycle.waiting_for_100_continue = True, False
        cycle.chunked_encoding = b"content-length" not in fields
        if cycle.chunked_encoding:
            cycle.transport.write(status_line + lines + b"\r\ntransfer-encoding: chunked\r\n\r\n")
            return True
        head, length = status_line + lines + b"\r\n\r\n", int(fields[b"content-length"])
        if length > _WORTH_JOINING:
            cycle.transport.write(head)
        else:
            self._waiting, length = head, len(head) + length
        cycle.expected_content_length = length
        return True
