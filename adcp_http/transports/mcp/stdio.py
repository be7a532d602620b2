"""This process's standard streams as a link: one message a line.

The SDK's own stdio transport passes each message through three threads and two models, which
costs four times as much as answering it.
"""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, BinaryIO

from adcp_http import json
from adcp_http.core import limits
from adcp_http.transports.jsonrpc import INVALID_REQUEST, PARSE_ERROR, RpcError
from adcp_http.transports.mcp.duplex import Write

_CHUNK = 256 * 1024
_CHUNKS_AHEAD = 256


@asynccontextmanager
async def stdio_link(
    options: limits.RequestLimits, longest_line: int
) -> AsyncIterator[tuple[AsyncIterator[Any], Write]]:
    """Takes the streams for good, so that a stray `print` goes to stderr and not on the wire."""
    sys.stdout.flush()
    source, sink = os.dup(0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    async def write(message: bytes) -> None:
        _write_line(sink, message)

    async def messages() -> AsyncIterator[Any]:
        async for line in _lines_of(source, longest_line):
            if len(line) > longest_line:
                problem = f"The line is over {longest_line:,} bytes (MCP_BODY_SIZE_LIMIT)"
                yield RpcError(INVALID_REQUEST, problem)
                continue
            try:
                yield limits.parse(line, options)
            except json.InvalidJson as error:
                yield RpcError(PARSE_ERROR, str(error))

    try:
        yield messages(), write
    finally:
        with suppress(BrokenPipeError):
            sink.close()


def _write_line(sink: BinaryIO, message: bytes) -> None:
    with suppress(BrokenPipeError):  # The client has left, and its end of stdin will say so.
        sink.write(json.on_one_line(message) + b"\n")
        sink.flush()


async def _lines_of(source: int, longest: int) -> AsyncIterator[bytes]:
    """A line that is longer than `longest` is cut short, but is still too long."""
    chunks: asyncio.Queue[bytes] = asyncio.Queue()
    loop, room = asyncio.get_running_loop(), threading.Semaphore(_CHUNKS_AHEAD)

    # In a thread, since an event loop cannot watch a file, or any stdin on Windows.
    def read() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            try:
                while room.acquire() and (chunk := os.read(source, _CHUNK)):
                    loop.call_soon_threadsafe(chunks.put_nowait, chunk)
            finally:
                loop.call_soon_threadsafe(chunks.put_nowait, b"")

    threading.Thread(target=read, name="stdin", daemon=True).start()
    unfinished = bytearray()
    while True:
        chunk = await chunks.get()
        room.release()
        ended, newline, rest = (chunk or b"\n").rpartition(b"\n")
        if newline:
            lines, unfinished = bytes(unfinished + ended).split(b"\n"), bytearray()
            for line in filter(bytes.strip, lines):
                yield line
        if len(unfinished) <= longest:
            unfinished += rest
        if not chunk:
            return
