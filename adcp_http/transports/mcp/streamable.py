"""Streamable HTTP: every revision of MCP from 2025-03-26 on, at one URL."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msgspec import Raw
from starlette.types import Receive, Send

from adcp_http.exchange import Exchange, Refusal, send_json, send_status
from adcp_http.json import encode
from adcp_http.transports import jsonrpc
from adcp_http.transports.jsonrpc import INVALID_REQUEST, Message, RpcError
from adcp_http.transports.mcp import revisions
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.dispatch import Dispatcher, read_profile
from adcp_http.transports.mcp.revisions import HANDSHAKE_HEADERS, MODERN, UNSTATED
from adcp_http.transports.mcp.sessions.events import Recorder
from adcp_http.transports.mcp.sessions.manager import Session, Sessions
from adcp_http.transports.mcp.sessions.streams import require_sse, serve_get
from adcp_http.transports.sse import (
    KEEP_ALIVE,
    Accept,
    EventStream,
    Streams,
    event,
    read_accept,
    send_events,
)

SESSION_HEADER = b"mcp-session-id"
VERSION_HEADER = b"mcp-protocol-version"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"


class Reply:
    """The channel of the calls in one POST. A call in a session can be resumed."""

    __slots__ = (
        "_accept", "_age", "_call", "_done", "_receive", "_recorder", "_send", "_session",
        "_stream", "_streaming", "_streams",
    )  # fmt: skip

    def __init__(self, streams: Streams, accept: Accept, receive: Receive, send: Send) -> None:
        self._streams = streams
        self._accept = accept
        self._receive = receive
        self._send = send
        self._age = 0.0
        self._streaming = self._done = False
        self._call: McpCall | None = None
        self._session: Session | None = None
        self._stream: EventStream | None = None
        self._recorder: Recorder | None = None
        streams.ticker.add(self)

    def carry(self, call: McpCall, session: Session | None) -> None:
        """Makes this the reply to `call` alone."""
        self._session = session
        self._call, call.channel, call.pause_stream = call, self, self._pause

    @property
    def reaches_client(self) -> bool:
        return self._accept.sse and not self._done

    async def send(self, message: bytes | None) -> None:
        """Streams a message. None only starts the stream."""
        if self.reaches_client:
            frames = await self._frames(message, last=False)
            stream = self._open()
            stream.write(frames or KEEP_ALIVE)
            await stream.pace()

    async def finish(self, response: bytes, status: int = 200) -> None:
        self._done = True
        if not self._streaming and (self._accept.json or status != 200):
            await send_json(self._send, status, response)
            return
        frames = await self._frames(response, last=True)
        await self._open().finish(frames)
        if self._recorder is not None:
            await self._recorder.saved()

    async def finish_batch(self, responses: Sequence[bytes]) -> None:
        if self._streaming or not self._accept.json:
            self._done = True
            await self._open().finish(b"".join(map(event, responses)))
        else:
            await self.finish(encode([Raw(each) for each in responses]))

    def release(self) -> None:
        self._done = True
        self._streams.ticker.remove(self)
        if self._stream is not None:
            self._stream.close()
        if self._call is not None:
            self._call.channel = self._call.pause_stream = None

    def tick(self, seconds: float) -> None:
        self._age += seconds
        if self._done:
            return
        if self._recorder is not None:
            self._recorder.tick()
            caller = self._call and self._call.auth_info
            if caller and caller.expired and self._recorder.has_given_id:
                self._open().end()  # The client resumes it with fresh credentials.
        if self._streaming:
            return
        if self._call is not None and self._call.version == MODERN:
            self._open().watch()
        # A proxy would give up on a JSON reply that stays silent for long.
        if self._accept.names_sse and self._age >= self._streams.options.keep_alive_seconds:
            self._streams.ticker.spawn(self.send(None))

    def _open(self) -> EventStream:
        if self._stream is None:
            self._stream = EventStream(self._streams, self._receive, self._send)
            if self._call is not None and self._call.version == MODERN:
                self._stream.on_end = self._call.cancel
        return self._stream

    async def _frames(self, message: bytes | None, *, last: bool) -> bytes:
        if not self._streaming:
            self._streaming = True
            if self._call is not None and (session := self._session) is not None:
                self._recorder = session.sessions.events.recorder(session, self._call)
        if self._recorder is not None:
            return await self._recorder.add(message, last=last)
        return event(message) if message else b""

    async def _pause(self) -> None:
        """Closes the connection but not the call, if the client knows to come back."""
        if self._session is not None and self.reaches_client:
            await self.send(None)
            if self._recorder is not None and self._recorder.has_given_id:
                self._open().end()


class StreamableHttp:
    def __init__(self, dispatcher: Dispatcher, sessions: Sessions, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._sessions = sessions
        self._streams = streams
        self._options = streams.options

    async def post(self, http: Exchange, receive: Receive, send: Send) -> None:
        accept = read_accept(http.fields.get(b"accept", b""))
        if not accept.sse:
            if not accept.json:
                raise Refusal(406, "bad_request", "Accept application/json or text/event-stream")
        elif not self._options.enable_json_response:
            accept = accept._replace(json=False)
        body = await jsonrpc.read_body(http, self._options)
        if type(body) is list:
            return await self._batch(body, http, accept, receive, send)

        message = jsonrpc.read_message(body)
        self._dispatcher.admit(message, http.auth_info)
        header, session = http.fields.get(VERSION_HEADER), None
        if revisions.is_modern(message, header):
            version = MODERN
            _check_modern(message, http)
        elif message.method == "initialize" and message.id is not None:
            return await self._initialize(message, http, accept, receive, send)
        elif self._options.stateless:
            version = _stated_version(header, message)
        else:
            _stated_version(header, message)
            id, sessions = _session_id(http), self._sessions
            session = sessions.cached(id, http) or await sessions.find(id, http, unsigned=True)
            version = session.version
            if http.auth_info is None and session.owner is not None:
                session = None  # answered like a stranger's, so it cannot touch the owner's calls

        call = McpCall(message, version, http.auth_info, http, session)
        if message.id is None or message.method is None:
            await self._dispatcher.take(call)
            return await send_status(send, 202)
        reply = Reply(self._streams, accept, receive, send)
        try:
            reply.carry(call, session)
            if message.method == "subscriptions/listen":
                return await self._listen(call, reply, accept)
            if session is not None and not accept.json:
                await reply.send(None)  # the client can resume from the very start
            response = await self._dispatcher.answer(call)
            await reply.finish(response, 200 if call.failure is None else _status_of(call))
        finally:
            reply.release()

    async def get(self, http: Exchange, receive: Receive, send: Send) -> None:
        require_sse(http)
        await serve_get(
            self._streams,
            await self._session_of(http),
            http.auth_info,
            http.fields.get(b"last-event-id", b"").decode("latin-1"),
            receive,
            send,
            lists_change=self._dispatcher.sdk_bridge is not None,
        )

    async def delete(self, http: Exchange, receive: Receive, send: Send) -> None:
        await self._sessions.end(await self._session_of(http, unsigned=True))
        await send_status(send, 200)

    async def _session_of(self, http: Exchange, *, unsigned: bool = False) -> Session:
        _stated_version(http.fields.get(VERSION_HEADER))
        return await self._sessions.find(_session_id(http), http, unsigned=unsigned)

    async def _initialize(
        self, message: Message, http: Exchange, accept: Accept, receive: Receive, send: Send
    ) -> None:
        try:
            profile = read_profile(message.params)
        except RpcError as error:
            error.id = message.id
            raise
        headers = []
        if not self._options.stateless:
            headers.append((SESSION_HEADER, (await self._sessions.open(http, profile)).id.encode()))
        result = self._dispatcher.welcome(profile.version, reachable=bool(headers))
        response = jsonrpc.result_message(message.id, result)
        if accept.json:
            await send_json(send, 200, response, headers)
        else:
            await send_events(send, event(response), headers)

    async def _listen(self, call: McpCall, reply: Reply, accept: Accept) -> None:
        if not accept.sse:
            raise Refusal(406, "bad_request", "subscriptions/listen needs text/event-stream")
        held: AbstractContextManager[None] = nullcontext()
        if (sdk_bridge := self._dispatcher.sdk_bridge) is not None:
            await sdk_bridge.changes.signals.start()  # first, so that no shutdown slips in between
            held = self._streams.hold(call.auth_info, sdk_bridge.changes.end_listening, call.cancel)
        with held:
            response = await self._dispatcher.answer(call)
        if call.cancelled:  # A result tells the client that the end was meant.
            result = {"resultType": "complete", "_meta": {SUBSCRIPTION_KEY: call.id}}
            response = jsonrpc.result_message(call.id, result)
        await reply.finish(response, _status_of(call))

    async def _batch(
        self, body: list[Any], http: Exchange, accept: Accept, receive: Receive, send: Send
    ) -> None:
        if not 0 < len(body) <= self._options.max_batch:
            problem = f"A batch holds 1 to {self._options.max_batch} messages (MCP_MAX_BATCH)"
            raise RpcError(INVALID_REQUEST, problem)
        if http.auth_info is None and len(body) > (most := self._options.max_anonymous_batch):
            problem = f"A batch of over {most} needs credentials (MCP_MAX_ANONYMOUS_BATCH)"
            raise Refusal(401, "auth_missing", problem)
        if http.rate_limit is not None and len(body) > 1:
            await http.rate_limit.count_more(http, len(body) - 1)
        messages = [jsonrpc.read_message(each) for each in body]
        header = http.fields.get(VERSION_HEADER)
        for message in messages:
            self._dispatcher.admit(message, http.auth_info)
            if message.method == "initialize" or revisions.is_modern(message, header):
                raise RpcError(INVALID_REQUEST, "Send this request alone, not in a batch")
        stated = _stated_version(header)
        session = None if self._options.stateless else await self._session_of(http)
        if (version := session.version if session else stated) > UNSTATED:
            raise RpcError(INVALID_REQUEST, f"MCP {version} has no batches: send one message")

        reply = Reply(self._streams, accept, receive, send)
        try:
            calls = [
                McpCall(each, version, http.auth_info, http, session, reply) for each in messages
            ]
            requests = [call for call in calls if call.id is not None and call.method]
            for call in calls:
                if call not in requests:
                    await self._dispatcher.take(call)
            if not requests:
                return await send_status(send, 202)
            answer = self._dispatcher.answer
            if http.auth_info is None:  # in this task, whose time counts against strangers' share
                await reply.finish_batch([await answer(call) for call in requests])
            else:
                await reply.finish_batch(await asyncio.gather(*map(answer, requests)))
        finally:
            reply.release()


def _check_modern(message: Message, http: Exchange) -> None:
    if message.method is None:
        raise RpcError(INVALID_REQUEST, f"MCP {MODERN} has no requests for a client to answer")
    if message.id is not None:
        revisions.check_envelope(message, http.fields)


def _stated_version(header: bytes | None, message: Message | None = None) -> str:
    if header is None:
        return UNSTATED
    if version := HANDSHAKE_HEADERS.get(header):
        return version
    raise revisions.unsupported(header.decode("latin-1"), message.id if message else None)


def _session_id(http: Exchange) -> str:
    if id := http.fields.get(SESSION_HEADER):
        return id.decode("latin-1")
    problem = f"Send the Mcp-Session-Id that initialize returned, or speak MCP {MODERN}"
    raise Refusal(400, "bad_request", problem)


def _status_of(call: McpCall) -> int:
    if call.failure is None or call.version != MODERN:
        return 200
    return revisions.MODERN_STATUS.get(call.failure.code, 200)
