"""A log of events in an `EventStore` of the `mcp` SDK."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote

from mcp.server.streamable_http import EventMessage, EventStore
from mcp_types import JSONRPCError, JSONRPCResponse, jsonrpc_message_adapter

from adcp_http.runtime import Runtime
from adcp_http.store import StoreUnavailable
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.sessions.events import (
    STANDALONE,
    EventPage,
    EventsGone,
    LoggedSession,
    Recorder,
)
from adcp_http.transports.mcp.sessions.records import SessionRecord, signal

log = logging.getLogger(__name__)


class _Recorder(Recorder):
    def __init__(self, events: "SdkEvents", session: LoggedSession, call: McpCall) -> None:
        super().__init__(session, call)
        self._events = events
        self._in_order = asyncio.Lock()

    async def add(self, message: bytes | None, *, last: bool) -> bytes:
        async with self._in_order:
            return await super().add(message, last=last)

    async def log(self, message: bytes | None, *, last: bool) -> str | None:
        try:
            return await self._events.append(self.session, self.stream, message)
        except Exception:
            log.exception("event_store failed: this event is sent, but cannot be replayed")
            return None


class SdkEvents:
    def __init__(self, runtime: Runtime, store: EventStore) -> None:
        self._runtime = runtime
        self._store = store

    def recorder(self, session: LoggedSession, call: McpCall) -> Recorder:
        return _Recorder(self, session, call)

    async def append(self, session: LoggedSession, stream: str, message: bytes | None) -> str:
        typed = jsonrpc_message_adapter.validate_json(message) if message else None
        position = await self._store.store_event(_stream_id(session, stream), typed)
        if message is not None:
            with suppress(StoreUnavailable):
                wake = signal("wake", session.id, stream)
                await self._runtime.store.commit([wake], durable=False)
        return quote(position, safe="")

    async def push(self, session: LoggedSession, message: bytes) -> None:
        await self.append(session, STANDALONE, message)

    async def start(self, session: LoggedSession, record: SessionRecord) -> str:
        with _as_outage():
            return await self.append(session, STANDALONE, None)

    def delivered(self, record: SessionRecord, position: str) -> None:
        """A new stream starts at the end of the log, so there is nothing to note."""

    async def after(self, session: LoggedSession, stream: str, position: str) -> EventPage:
        replayed: list[EventMessage] = []

        async def collect(replay: EventMessage) -> None:
            if replay.message is not None:
                replayed.append(replay)

        with _as_outage():
            try:
                found = await self._store.replay_events_after(unquote(position), collect)
            except (ValueError, LookupError):  # how a store takes an id that it never gave
                raise EventsGone from None
        # The client chose the position, which may lie in another session's stream.
        if found != _stream_id(session, stream) and (found is not None or replayed):
            raise EventsGone
        events = [
            (
                quote(each.event_id or "", safe=""),
                each.message.model_dump_json(by_alias=True, exclude_unset=True).encode(),
            )
            for each in replayed
        ]
        over = any(isinstance(each.message, JSONRPCResponse | JSONRPCError) for each in replayed)
        return EventPage(events, over)


@contextmanager
def _as_outage() -> Iterator[None]:
    """A failure of the user's store is treated like one of ours: retry, and keep the stream."""
    try:
        yield
    except EventsGone:
        raise
    except Exception as error:
        log.error("event_store failed: %r", error)
        raise StoreUnavailable("event_store failed") from error


def _stream_id(session: LoggedSession, stream: str) -> str:
    return f"{session.id}-{stream}"
