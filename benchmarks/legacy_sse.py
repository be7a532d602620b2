"""Load over the HTTP+SSE transport, where a reply comes on another connection than its request."""

import asyncio
import re
import time

import uvloop

from benchmarks import wire
from benchmarks.work import INITIALIZE, Wrong


class LegacySse:
    def __init__(self, server, cell):
        self.port, self.work, self.connections = server.port, cell.work, cell.connections
        self.body = wire.request_for(cell.work, "mcp")[0]

    def check(self):
        async def call_once():
            async with _Session(self.port) as session:
                return await session.ask(self.body)

        wire.check(self.work, uvloop.run(asyncio.wait_for(call_once(), 120)))

    def run(self, seconds):
        return uvloop.run(asyncio.wait_for(self._run(seconds), seconds + 120))

    async def _run(self, seconds):
        is_right, verdicts = wire.judge(self.work), []
        opened = asyncio.Barrier(self.connections + 1)

        async def keep_calling():
            async with _Session(self.port) as session:
                await opened.wait()
                end = time.perf_counter() + seconds
                while time.perf_counter() < end:
                    verdicts.append(is_right(await session.ask(self.body)))

        async with asyncio.TaskGroup() as callers:
            for _ in range(self.connections):
                callers.create_task(keep_calling())
            await opened.wait()
            start = time.perf_counter()
        elapsed = time.perf_counter() - start
        return {"calls": len(verdicts), "seconds": elapsed, "wrong": verdicts.count(False)}


class _Session:
    def __init__(self, port):
        self.port, self._unread = port, b""
        headers = wire.HEADERS | {"host": f"127.0.0.1:{port}"}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    async def __aenter__(self):
        self._events, self._listening = await asyncio.open_connection("127.0.0.1", self.port)
        self._receipts, self._posting = await asyncio.open_connection("127.0.0.1", self.port)
        self._listening.write(f"GET /sse HTTP/1.1\r\n{self._headers}\r\n".encode())
        await _head(self._events)
        self._endpoint = await self._next_data()
        await self.ask(wire.request_for(INITIALIZE, "mcp")[0])
        await self._post(wire.text_of(wire.INITIALIZED))
        return self

    async def __aexit__(self, *_):
        self._listening.close()
        self._posting.close()

    async def ask(self, text):
        await self._post(wire.numbered(text))
        return await self._next_data()

    async def _post(self, text):
        body = text.encode()
        head = f"POST {self._endpoint} HTTP/1.1\r\n{self._headers}content-length: {len(body)}"
        self._posting.write(head.encode() + b"\r\n\r\n" + body)
        if length := re.search(rb"content-length: (\d+)", await _head(self._receipts)):
            await self._receipts.readexactly(int(length[1]))
        else:
            while await _chunk(self._receipts):
                pass

    async def _next_data(self):
        while True:
            while b"\n" not in self._unread:
                self._unread += await _chunk(self._events)
            line, _, self._unread = self._unread.partition(b"\n")
            if line.startswith(b"data:"):
                return line[5:].decode().strip()


async def _head(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 20"):
        raise Wrong(head.decode())
    return head


async def _chunk(reader):
    size = int(await reader.readuntil(b"\r\n"), 16)
    return (await reader.readexactly(size + 2))[:-2]
