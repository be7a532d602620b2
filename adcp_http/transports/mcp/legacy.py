"""The HTTP+SSE transport of MCP 2024-11-05: one stream a session, and POSTs beside it."""

import asyncio
import logging
from contextlib import closing, suppress
from functools import partial
from urllib.parse import parse_qs, quote

from starlette.types import Receive, Send

from adcp_http.exchange import Exchange, Refusal, send_status
from adcp_http.store import StoreUnavailable
from adcp_http.store.retries import through_outage
from adcp_http.transports import jsonrpc
from adcp_http.transports.mcp.call import LISTS, McpCall, Profile
from adcp_http.transports.mcp.dispatch import Dispatcher
from adcp_http.transports.mcp.revisions import HANDSHAKE
from adcp_http.transports.mcp.sessions.events import STANDALONE, EventPage
from adcp_http.transports.mcp.sessions.manager import Session, Sessions
from adcp_http.transports.mcp.sessions.records import SessionEnded
from adcp_http.transports.mcp.sessions.streams import StreamReader, require_sse
from adcp_http.transports.sse import EventStream, Streams, event

log = logging.getLogger(__name__)

_DELIVERY_SECONDS = 5
_QUERY = b"sessionId="


class LegacySse:
    def __init__(self, dispatcher: Dispatcher, sessions: Sessions, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._sessions = sessions
        self._streams = streams

    async def get(self, http: Exchange, receive: Receive, send: Send) -> None:
        self._dispatcher.admit_handshake(http.auth_info)
        require_sse(http)
        session: Session | None = None

        def drain() -> None:
            self._streams.ticker.spawn(_end_when_idle(session, stream))

        with (
            closing(EventStream(self._streams, receive, send)) as stream,
            self._streams.hold(http.auth_info, drain),
        ):
            topics = [LISTS] if self._dispatcher.sdk_bridge else []
            profile = Profile(version=HANDSHAKE[-1], topics=topics)
            session = await self._sessions.open(http, profile, legacy=True)
            endpoint = f"{quote(http.prefix)}{http.path}/message?sessionId={session.id}"
            stream.write(event(endpoint.encode(), name=b"endpoint"))
            session.legacy_stream = stream
            try:
                with session.waiting(STANDALONE) as woken:
                    await StreamReader(session, stream, STANDALONE, "0").follow(
                        EventPage([]), woken
                    )
            finally:
                session.finish()
                self._streams.ticker.spawn(self._end(session))

    async def post(self, http: Exchange, receive: Receive, send: Send) -> None:
        message = jsonrpc.read_message(await jsonrpc.read_body(http, self._streams.options))
        self._dispatcher.admit(message, http.auth_info)
        session = await self._sessions.find(_session_id(http), http, legacy=True)
        call = McpCall(message, session.version, http.auth_info, http, session, session)
        if message.id is None or message.method is None:
            await self._dispatcher.take(call)
            await send_status(send, 202)
        else:
            await _wait_for_reader(session)
            await send_status(send, 202)
            await self._deliver(session, await self._dispatcher.answer(call))

    async def _deliver(self, session: Session, response: bytes) -> None:
        """The POST has had its 202, so nobody can be told to retry."""
        try:
            await through_outage(partial(session.send, response), _DELIVERY_SECONDS)
        except StoreUnavailable:
            log.warning("The store is out of reach: a reply over legacy SSE is lost")

    async def _end(self, session: Session) -> None:
        with suppress(StoreUnavailable):  # then it expires
            await self._sessions.end(session)


async def _wait_for_reader(session: Session) -> None:
    """Takes no more requests from a client that is far behind with their replies."""
    if (stream := session.legacy_stream) is not None:
        await stream.pace()
        if stream.ended:
            raise SessionEnded


async def _end_when_idle(session: Session | None, stream: EventStream) -> None:
    """This stream cannot be resumed, so it stays for the replies that are on their way."""
    while session is not None and (tasks := [call.task for call in session.calls if call.task]):
        await asyncio.wait(tasks)
    stream.end()


def _session_id(http: Exchange) -> str:
    query = http.query
    if query.startswith(_QUERY) and b"&" not in query:
        return query[len(_QUERY) :].decode("latin-1")
    if ids := parse_qs(query.decode("latin-1")).get("sessionId"):
        return ids[0]
    raise Refusal(400, "bad_request", "Post to the URL in the stream's endpoint event")
