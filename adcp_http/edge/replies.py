"""The replies that the edge sends itself."""

from collections.abc import Iterable

from starlette.types import Send

from adcp_http.exchange import Header


async def send_json(send: Send, status: int, body: bytes, headers: Iterable[Header] = ()) -> None:
    described = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send_reply(send, status, [*described, *headers], body)


async def send_reply(send: Send, status: int, headers: list[Header], body: bytes = b"") -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
