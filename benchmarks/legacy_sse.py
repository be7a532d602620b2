"""Load over HTTP+SSE, which wrk cannot give: a reply comes on another connection than its call."""

import asyncio
import re
import time
from contextlib import asynccontextmanager, closing

import uvloop

from benchmarks import wire
from benchmarks.work import INITIALIZE, Wrong


class LegacySse:
    """It writes HTTP itself, because a client library would be slower than the servers."""

    def __init__(self, server, cell):
        self.port, self.work, self.connections = server.port, cell.work, cell.connections
        self.body = wire.request_for(cell.work, "mcp")[0]

    def check(self):
        async def call_once():
            async with _session(self.port) as ask:
                return await ask(self.body)

        wire.check(self.work, uvloop.run(asyncio.wait_for(call_once(), 120)))

    def run(self, seconds):
        return uvloop.run(asyncio.wait_for(self._run(seconds), seconds + 120))

    async def _run(self, seconds):
        is_right, verdicts, opened = wire.judge(self.work), [], asyncio.Barrier(self.connections)

        async def keep_calling():
            async with _session(self.port) as ask:
                await opened.wait()
                start = time.perf_counter()
                while (elapsed := time.perf_counter() - start) < seconds:
                    verdicts.append(is_right(await ask(self.body)))
                return elapsed

        took = max(await asyncio.gather(*(keep_calling() for _ in range(self.connections))))
        return {"calls": len(verdicts), "seconds": took, "wrong": verdicts.count(False)}


@asynccontextmanager
async def _session(port):
    events, listening = await asyncio.open_connection("127.0.0.1", port)
    receipts, posting = await asyncio.open_connection("127.0.0.1", port)
    fields = "".join(f"{name}: {value}\r\n" for name, value in wire.HEADERS.items())
    rest_of_head = f"HTTP/1.1\r\nhost: 127.0.0.1:{port}\r\n{fields}"

    async def next_event():
        await events.readuntil(b"data:")
        return (await events.readline()).decode().strip()

    async def ask(text, *, is_answered=True):
        body = wire.numbered(text).encode()
        head = f"POST {endpoint} {rest_of_head}content-length: {len(body)}\r\n\r\n"
        posting.write(head.encode() + body)
        if not (receipt := await receipts.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 202"):
            raise Wrong(receipt.decode())
        await receipts.readexactly(int(re.search(rb"content-length: (\d+)", receipt)[1]))
        return is_answered and await next_event()

    with closing(listening), closing(posting):
        listening.write(f"GET /sse {rest_of_head}\r\n".encode())
        await events.readuntil(b"\r\n\r\n")
        endpoint = await next_event()
        await ask(wire.request_for(INITIALIZE, "mcp")[0])
        await ask(wire.text_of(wire.INITIALIZED), is_answered=False)
        yield ask
