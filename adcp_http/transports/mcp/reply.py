"""The reply to one POST: JSON, until there is something to stream."""

from collections.abc import Sequence

from starlette.types import Receive, Send

from adcp_http.exchange import send_json
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.events import Recorder
from adcp_http.transports.mcp.revisions import MODERN
from adcp_http.transports.mcp.session import Session
from adcp_http.transports.sse import KEEP_ALIVE, Accept, EventStream, Streams, event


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
        streams.pulse.add(self)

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
            await self.finish(b"[%b]" % b",".join(responses))

    def release(self) -> None:
        self._done = True
        self._streams.pulse.remove(self)
        if self._stream is not None:
            self._stream.cut()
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
            self._streams.pulse.spawn(self.send(None))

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
