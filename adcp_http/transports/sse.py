"""Server-sent events over ASGI: framing, keep-alives, slow readers and shutdown."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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


class EventStream:
    """One SSE reply, which starts with the first write. Its owner must `finish` or `cut` it.

    `on_end` is called if the stream ends before that: the client left or stopped reading, or
    `end` was called.
    """

    def __init__(
        self, streams: "Streams", receive: Receive, send: Send, headers: Sequence[Header] = ()
    ) -> None:
        self.ended = False
        self.on_end: Callable[[], object] | None = None
        self._streams = streams
        self._receive = receive
        self._send = send
        self._headers: list[Header] | None = [*HEADERS, *headers]
        self._backlog = bytearray()
        self._complete = False
        self._soon: asyncio.Handle | None = None
        self._writer: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._wrote_at = time.monotonic()
        self._stuck_for = 0.0
        """Counted in ticks, so that a stall of our own loop is not blamed on the reader."""

    def write(self, frame: bytes) -> None:
        if not self.ended:
            self._backlog += frame
            if self._soon is None and self._writer is None:
                self._soon = asyncio.get_running_loop().call_soon(self._start_writer)

    async def pace(self) -> None:
        """Lets the writes so far go out, and holds a producer that is far ahead of its reader."""
        if len(self._backlog) > MAX_BACKLOG:
            await self._written()
        elif self._backlog and time.monotonic() - self._wrote_at > BURST_SECONDS:
            self._start_writer()
            await asyncio.sleep(0)

    def watch(self) -> None:
        """Starts to look out for the client's leaving."""
        if self._watcher is None and not self.ended:
            self._watcher = asyncio.create_task(self._await_disconnect())

    def end(self) -> None:
        """Ends the reply cleanly, after what has been written."""
        if not self.ended:
            self.ended = True
            if self._backlog or self._headers is None:  # else its owner may yet refuse
                self._start_writer()
            if self.on_end:
                self.on_end()

    async def finish(self, frame: bytes = b"") -> None:
        """Sends a last frame and the end of the reply."""
        if not self.ended:
            self._backlog += frame
            self.ended = True
        try:
            if self._headers is not None and self._writer is None:
                await self._write_backlog()  # the whole reply at once, with no task
            else:
                await self._written()
        finally:
            self.cut()

    def cut(self) -> None:
        """Stops at once, and releases everything."""
        was_open, self.ended, self._complete = not self.ended, True, True
        self._backlog.clear()
        self._streams.ticker.remove(self)
        for work in (self._soon, self._writer, self._watcher):
            if work is not None:
                work.cancel()
        self._soon = self._writer = self._watcher = None
        on_end, self.on_end = self.on_end, None
        if was_open and on_end:
            on_end()

    def tick(self, seconds: float) -> None:
        options = self._streams.options
        if self._writer is None:
            if time.monotonic() - self._wrote_at + seconds > options.keep_alive_seconds:
                self.write(KEEP_ALIVE)
        elif self._stuck_for >= (1 if self._streams.draining else options.slow_reader_seconds):
            self.cut()
        else:
            self._stuck_for += seconds

    def _start_writer(self) -> None:
        self._soon = None
        if self._writer is None and not self._complete:
            self._wrote_at = time.monotonic()
            self._writer = asyncio.create_task(self._write_backlog())
            self._streams.ticker.add(self)
            self.watch()

    async def _written(self) -> None:
        self._start_writer()
        if self._writer is not None:
            await asyncio.wait([self._writer])

    async def _write_backlog(self) -> None:
        if self._soon is not None:
            self._soon.cancel()
            self._soon = None
        try:
            if (headers := self._headers) is not None:
                self._headers = None
                if self.ended:  # The whole reply is known, so it can go out in one piece.
                    await yield_to_loop(len(self._backlog))
                    headers.append((b"content-length", b"%d" % len(self._backlog)))
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            while not self._complete and (self._backlog or self.ended):
                body, last = bytes(self._backlog), self.ended
                self._backlog.clear()
                self._complete = last
                await self._send(
                    {"type": "http.response.body", "body": body, "more_body": not last}
                )
                self._wrote_at, self._stuck_for = time.monotonic(), 0.0
        except OSError:  # how some ASGI servers report a client that has left
            self.cut()
        finally:
            self._writer = None

    async def _await_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self._complete:
            self.cut()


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
