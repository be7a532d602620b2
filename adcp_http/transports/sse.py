"""Server-sent events over ASGI: framing, keep-alives, slow readers and shutdown."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

from starlette.types import Receive, Send

from adcp_http.caller import AuthInfo, on_expiry
from adcp_http.concurrency import Ticker
from adcp_http.exchange import Header, Refusal, yield_to_loop
from adcp_http.json import on_one_line
from adcp_http.transports.options import TransportOptions

HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
)
KEEP_ALIVE = b": keep-alive\n\n"
MAX_BACKLOG = 256 * 1024
BURST_SECONDS = 0.002
"""Events that follow each other within this time may share one write."""


class Accept(NamedTuple):
    json: bool
    sse: bool
    names_sse: bool
    """Not just by a wildcard, so the client is known to read streams."""


@lru_cache(maxsize=64)
def read_accept(header: bytes) -> Accept:
    wanted = {}
    for entry in (header or b"*/*").lower().replace(b" ", b"").split(b","):
        media_type, *parameters = entry.split(b";")
        wanted[media_type] = not any(each.rstrip(b"0.") == b"q=" for each in parameters)
    anything = wanted.get(b"*/*", False)
    return Accept(
        wanted.get(b"application/json", wanted.get(b"application/*", anything)),
        wanted.get(b"text/event-stream", wanted.get(b"text/*", anything)),
        wanted.get(b"text/event-stream", False),
    )


def event(data: bytes, id: bytes | None = None, name: bytes = b"message") -> bytes:
    """One event. `data` is a single line, as compact JSON is."""
    data = on_one_line(data)
    if id is None:
        return b"event: %b\ndata: %b\n\n" % (name, data)
    return b"event: %b\nid: %b\ndata: %b\n\n" % (name, id, data)


async def send_events(send: Send, frames: bytes, headers: Sequence[Header] = ()) -> None:
    """Sends a reply whose events are all known, as one body."""
    fields = [*HEADERS, *headers, (b"content-length", b"%d" % len(frames))]
    await yield_to_loop(len(frames))
    await send({"type": "http.response.start", "status": 200, "headers": fields})
    await send({"type": "http.response.body", "body": frames})


class EventStream:
    """One SSE reply that any task can write to. Its owner must `finish` or `close` it.

    An `EventSourceResponse` opens just after the first write, unless the reply is finished by then.
    `on_end` is called if the stream ends before its owner is done: the client left or stopped
    reading, or `end` was called.
    """

    def __init__(self, streams: "Streams", receive: Receive, send: Send) -> None:
        self.ended = False
        self.on_end: Callable[[], object] | None = None
        self._streams = streams
        self._receive = receive
        self._send = send
        self._backlog = bytearray()
        self._closed = False
        self._has_news = asyncio.Event()
        self._caught_up = asyncio.Event()
        self._opening: asyncio.Handle | None = None
        self._response: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._wrote_at = time.monotonic()
        self._stuck_for = 0.0
        """Counted in ticks, so that a stall of our own loop is not blamed on the reader."""

    def write(self, frame: bytes) -> None:
        if not self.ended:
            self._backlog += frame
            self._wake()
            if self._response is None and self._opening is None:
                self._opening = asyncio.get_running_loop().call_soon(self._open)

    async def pace(self) -> None:
        """Lets the writes so far go out, and holds a producer that is far ahead of its reader."""
        due = self._backlog and time.monotonic() - self._wrote_at > BURST_SECONDS
        if len(self._backlog) > MAX_BACKLOG or (due and self._response is None):
            await self._caught_up.wait()
        elif due:
            await asyncio.sleep(0)

    def watch(self) -> None:
        """Looks out for the client's leaving while nothing is written yet."""
        if self._watcher is None and self._response is None and not self.ended:
            self._watcher = asyncio.create_task(self._await_disconnect())

    def end(self) -> None:
        """Ends the reply cleanly, after what has been written. With none, it can yet be refused."""
        if not self.ended:
            self.ended = True
            self._wake()
            if self.on_end:
                self.on_end()

    async def finish(self, frame: bytes = b"") -> None:
        """Sends a last frame and the end of the reply."""
        if not self.ended:
            self._backlog += frame
            self.ended = True
            self._wake()
        try:
            if self._response is not None:
                await asyncio.wait([self._response])
            elif not self._closed:
                frames = bytes(self._backlog)
                self.close()
                with suppress(OSError):  # how some ASGI servers report a client that has left
                    await send_events(self._send, frames)
        finally:
            self.close()

    def close(self) -> None:
        """Stops at once, and releases everything."""
        if self._closed:
            return
        was_open, self.ended, self._closed = not self.ended, True, True
        self._backlog.clear()
        self._caught_up.set()
        self._streams.ticker.remove(self)
        for work in (self._opening, self._response, self._watcher):
            if work is not None:
                work.cancel()
        self._opening = self._response = self._watcher = None
        on_end, self.on_end = self.on_end, None
        if was_open and on_end:
            on_end()

    def tick(self, seconds: float) -> None:
        options = self._streams.options
        if self._caught_up.is_set():
            if time.monotonic() - self._wrote_at + seconds > options.keep_alive_seconds:
                self.write(KEEP_ALIVE)
        elif self._stuck_for >= (1 if self._streams.draining else options.slow_reader_seconds):
            self.close()
        else:
            self._stuck_for += seconds

    def _wake(self) -> None:
        self._caught_up.clear()
        self._has_news.set()

    def _open(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()  # the response watches from here on
        self._response = asyncio.create_task(self._respond())
        self._streams.ticker.add(self)

    async def _respond(self) -> None:
        from sse_starlette import EventSourceResponse  # brings uvicorn, which not every host needs

        # Keep-alives and slow readers are left to `tick`, which costs no task or timer a stream.
        # Shutdown is left to `Streams.drain`: the library's would drop replies still to come.
        response = EventSourceResponse(self._chunks(), ping=0, shutdown_grace_period=math.inf)
        response.raw_headers = list(HEADERS)
        try:
            with suppress(OSError):
                await response({"type": "http", "method": "GET"}, self._receive, self._send)
        finally:
            self._response = None
            self.close()

    async def _chunks(self) -> AsyncIterator[bytes]:
        # A stream that was closed waits here to be cancelled, or its client would see a clean end.
        while self._backlog or not self.ended or self._closed:
            if self._backlog:
                chunk = bytes(self._backlog)
                self._backlog.clear()
                yield chunk
                self._wrote_at, self._stuck_for = time.monotonic(), 0.0
            else:
                self._caught_up.set()
                self._has_news.clear()
                await self._has_news.wait()

    async def _await_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.close()


class Streams:
    """What the streams of one worker share: a timer, their caps, and shutdown."""

    def __init__(self, options: TransportOptions) -> None:
        self.options = options
        self.ticker = Ticker(
            min(1, options.keep_alive_seconds / 2, options.session_idle_seconds / 8)
        )
        self.draining = False
        self._held: dict[object, Callable[[], object]] = {}
        self._callers: Counter[str | None] = Counter()

    def __len__(self) -> int:
        """How many listening streams are open."""
        return len(self._held)

    @contextmanager
    def hold(
        self,
        caller: AuthInfo | None,
        end: Callable[[], object],
        expire: Callable[[], object] | None = None,
    ) -> Iterator[None]:
        """Admits a stream that has no end of its own.

        `end` is called at shutdown, and `expire`, or else `end`, when the credentials expire.
        """
        principal = caller.principal if caller else None
        if self.draining:
            raise Refusal(503, "unavailable", "This worker is stopping: retry", retry_after=1)
        if self._callers[principal] >= self.options.max_streams_per_caller:
            problem = "Too many open streams: close one (MCP_MAX_STREAMS_PER_CALLER)"
            raise Refusal(429, "rate_limited", problem, retry_after=5)
        if len(self._held) >= self.options.max_streams:
            problem = "This worker holds all the streams it may (MCP_MAX_STREAMS)"
            raise Refusal(503, "unavailable", problem, retry_after=5)
        self._held[place := object()] = end
        self._callers[principal] += 1
        try:
            with on_expiry(caller, expire or end):
                yield
        finally:
            del self._held[place]
            self._callers[principal] -= 1
            if not self._callers[principal]:
                del self._callers[principal]
            if not self._held:
                self._held.clear()  # gives back the table

    def drain(self) -> None:
        self.draining = True
        for end in list(self._held.values()):
            end()
