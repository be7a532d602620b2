"""Streams that follow a log of events: the GET stream, a resumed one, and legacy SSE."""

import asyncio
import re
from contextlib import closing, suppress

from starlette.types import Receive, Send

from adcp_http.caller import AuthInfo
from adcp_http.exchange import Exchange, Refusal, send_status
from adcp_http.store import Operation, StoreUnavailable
from adcp_http.transports.mcp.call import LISTS
from adcp_http.transports.mcp.revisions import PRIMED
from adcp_http.transports.mcp.sessions.events import (
    STANDALONE,
    EventPage,
    EventsGone,
    event_id,
    priming_event,
)
from adcp_http.transports.mcp.sessions.manager import Session
from adcp_http.transports.mcp.sessions.records import SessionEnded, SessionRecord, signal
from adcp_http.transports.sse import KEEP_ALIVE, EventStream, Streams, event, read_accept

_EVENT_ID = re.compile(r"(0|[0-9a-f]{16})\.([!-~]+)")
_LOOK_AGAIN_SECONDS = 5
"""No signal tells that the worker behind a request has died."""


class StreamReader:
    """Sends a stream's events as any worker logs them."""

    def __init__(self, session: Session, stream: EventStream, name: str, position: str) -> None:
        self.session = session
        self.stream = stream
        self.name = name
        self.position = position
        self.listener: int | None = None
        """Set for a GET stream, which gives way to a later one."""
        self.log = session.sessions.log_of(session)

    async def read(self) -> EventPage:
        page = await self.log.after(self.session, self.name, self.position)
        if page.events:
            self.position = page.events[-1][0]
        if self.listener is None:
            return page

        def claim(record: SessionRecord) -> None:
            if record.listener == self.listener:
                self.log.delivered(record, self.position)

        replaced = (await self.session.edit(claim)).listener != self.listener
        return EventPage([], over=True) if replaced else page

    async def follow(self, page: EventPage, woken: asyncio.Event) -> None:
        """Sends `page` and all that comes after it, until the stream or the session ends."""
        self.stream.on_end = woken.set
        patience = None if self.name == STANDALONE else _LOOK_AGAIN_SECONDS
        with suppress(Refusal):
            while not self.stream.ended:
                for position, message in page.events:
                    id = None if self.session.legacy else event_id(self.name, position)
                    self.stream.write(event(message, id))
                await self.stream.pace()
                if page.over:
                    break
                if not page.events:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(patience):
                            await woken.wait()
                woken.clear()
                if self.session.ended or self.stream.ended:
                    break
                page = await self._read_through_outage(woken)
        await self.stream.finish()

    async def _read_through_outage(self, woken: asyncio.Event) -> EventPage:
        position = self.position
        try:
            return await self.read()
        except StoreUnavailable:
            self.position = position
            asyncio.get_running_loop().call_later(1, woken.set)
            return EventPage([])


def require_sse(http: Exchange) -> None:
    if not read_accept(http.fields.get(b"accept", b"")).sse:
        raise Refusal(406, "bad_request", "A GET must accept text/event-stream")


async def serve_get(
    streams: Streams,
    session: Session,
    caller: AuthInfo | None,
    last_event_id: str,
    receive: Receive,
    send: Send,
    *,
    lists_change: bool,
) -> None:
    name, position = _read_event_id(last_event_id) if last_event_id else (STANDALONE, "")
    with (
        closing(EventStream(streams, receive, send)) as stream,
        streams.hold(caller, stream.end),
        session.waiting(name) as woken,
    ):
        reader = StreamReader(session, stream, name, position)
        if name == STANDALONE:
            await _take_over(reader, caller, lists_change)
        start = reader.position
        page = await reader.read()
        if page.over and not page.events and name != STANDALONE:
            await send_status(send, 204)  # tells an SSE client not to come back
            return
        primed = not position and session.version >= PRIMED
        stream.write(priming_event(name, start) if primed else KEEP_ALIVE)
        await reader.follow(page, woken)


async def _take_over(reader: StreamReader, caller: AuthInfo | None, lists_change: bool) -> None:
    """Makes this the session's one GET stream. The one before may be dead without our knowing."""
    session = reader.session

    def take(record: SessionRecord) -> list[Operation]:
        if record.owner != (caller.principal if caller else None):
            raise SessionEnded
        record.listener += 1
        if lists_change and LISTS not in record.topics:
            record.topics.append(LISTS)
        return [signal("wake", session.id, STANDALONE)] if record.listener > 1 else []

    record = await session.edit(take)
    reader.listener = record.listener
    reader.position = reader.position or await reader.log.start(session, record)


def _read_event_id(text: str) -> tuple[str, str]:
    if match := _EVENT_ID.fullmatch(text.strip()):
        return match[1], match[2]
    raise EventsGone
