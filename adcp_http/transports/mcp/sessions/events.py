"""What a log of events must do for streams to be resumable."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from adcp_http.exchange import Refusal
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.revisions import PRIMED
from adcp_http.transports.mcp.sessions.records import Edit, SessionRecord
from adcp_http.transports.sse import event

STANDALONE = "0"
"""The name of a session's GET stream. Each POST's stream has a random name."""


class EventsGone(Refusal):
    def __init__(self) -> None:
        problem = "The events after this Last-Event-ID are not kept: send the request again"
        super().__init__(410, "bad_request", problem)


class LoggedSession(Protocol):
    """What a log needs of a session."""

    id: str
    owner: str | None

    async def profile(self) -> SessionRecord: ...

    async def edit(self, edit: Edit) -> SessionRecord: ...


class EventPage(NamedTuple):
    events: list[tuple[str, bytes]]
    """Each message with its position."""
    over: bool = False


def event_id(stream: str, position: str) -> bytes:
    return f"{stream}.{position}".encode()


def priming_event(stream: str, position: str) -> bytes:
    """Gives the client a place to resume from before there is a message."""
    return b"id: %b\nretry: 500\ndata: \n\n" % event_id(stream, position)


class Recorder(ABC):
    """Logs the stream of one request."""

    def __init__(self, session: LoggedSession, call: McpCall, stream: str) -> None:
        self.session = session
        self.stream = stream
        self.has_given_id = False
        self._must_prime = call.version >= PRIMED

    async def add(self, message: bytes | None, *, last: bool) -> bytes:
        """Logs a message, and returns the frames to send."""
        frames = b""
        if self._must_prime:
            self._must_prime = False
            if (position := await self.log(None, last=False)) is not None:
                frames, self.has_given_id = priming_event(self.stream, position), True
        if message is None:
            return frames
        if (position := await self.log(message, last=last)) is None:
            return frames + event(message)
        self.has_given_id = True
        return frames + event(message, event_id(self.stream, position))

    @abstractmethod
    async def log(self, message: bytes | None, *, last: bool) -> str | None:
        """Returns the message's position, or None if it cannot be kept."""

    async def saved(self) -> None:  # noqa: B027
        """Returns once all that was logged is stored."""

    def tick(self) -> None:  # noqa: B027
        """Called while the request runs."""


class EventLog(Protocol):
    def recorder(self, session: LoggedSession, call: McpCall) -> Recorder: ...

    async def push(self, session: LoggedSession, message: bytes) -> None:
        """Adds to the standalone stream, from any worker."""

    async def start(self, session: LoggedSession, record: SessionRecord) -> str:
        """The position at which a new standalone stream begins."""

    async def after(self, session: LoggedSession, stream: str, position: str) -> EventPage:
        """The next events, if any, or `EventsGone`."""

    def delivered(self, record: SessionRecord, position: str) -> None:
        """Notes how far the standalone stream has come."""
