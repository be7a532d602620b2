"""Whatever an app sends, the bytes on the wire are those that uvicorn alone would write."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvicorn

from adcp_http.cli.quick_heads import QuickHeads
from tests.support.stores import until
from tests.support.worker import free_port

JSON = (b"content-type", b"application/json")
LARGE = b"x" * 200_000
POST = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n"
LAST = b"POST / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


def length(count):
    return b"content-length", b"%d" % count


REPLIES = {
    "sized": (200, [JSON, length(2)], [b"{}"]),
    "empty": (202, [length(0)], [b""]),
    "in parts": (200, [length(4)], [b"ab", b"", b"cd"]),
    "large": (200, [length(len(LARGE))], [LARGE]),
    "streamed": (200, [JSON], [b"one", b"two"]),
    "repeated names": (200, [(b"vary", b"a"), (b"vary", b"b"), length(0)], [b""]),
    "no headers": (200, [], [b"a"]),
    "refusal": (401, [length(0)], [b""]),
    "upper case": (200, [(b"Content-Length", b"1")], [b"a"]),
    "closing": (200, [(b"connection", b"close"), length(0)], [b""]),
    "not ASCII": (200, [(b"x-name", "é".encode()), length(0)], [b""]),
    "split value": (200, [(b"x-name", b"a\r\nset-cookie: b"), length(0)], [b""]),
    "split name": (200, [(b"x\n", b"a"), length(0)], [b""]),
    "body too short": (200, [length(3)], [b"a"]),
}


def app_that_sends(status, headers, parts):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": status, "headers": headers})
        for number, part in enumerate(parts, 1):
            more = number < len(parts)
            await send({"type": "http.response.body", "body": part, "more_body": more})

    return app


@asynccontextmanager
async def serving(app):
    port = free_port()
    config = uvicorn.Config(
        app, port=port, interface="asgi3", lifespan="off", date_header=False, log_config=None
    )
    server = uvicorn.Server(config)
    running = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    yield port
    server.should_exit = True
    await running


async def wire_bytes(app):
    async with serving(app) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(POST + POST + LAST)
        received = await reader.read()
        writer.close()
    return received


@pytest.mark.parametrize("name", REPLIES)
async def test_the_wire_is_the_same_as_uvicorns(name):
    app = app_that_sends(*REPLIES[name])
    ours, theirs = await wire_bytes(QuickHeads(app)), await wire_bytes(app)
    assert ours == theirs
    assert ours or name.startswith("split")
