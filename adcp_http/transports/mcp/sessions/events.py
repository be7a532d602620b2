"""The logs of events that make streams resumable: what one must do, and the default one."""

import asyncio
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from adcp_http.exchange import Refusal
from adcp_http.json import decode, encode
from adcp_http.runtime import Runtime
from adcp_http.store import Delete, Operation, Put, StoreUnavailable
from adcp_http.transports.jsonrpc import INTERNAL_ERROR, Id, RpcError, error_message
from adcp_http.transports.mcp.call import McpCall
from adcp_http.transports.mcp.revisions import PRIMED
from adcp_http.transports.mcp.sessions.records import Edit, SessionRecord, signal
from adcp_http.transports.sse import MAX_BACKLOG, Streams, event

log = logging.getLogger(__name__)

STANDALONE = "0"
"""The name of a session's GET stream. Each POST's stream has a random name."""
GATHER_SECONDS = 0.003
LEASE_SECONDS = 15
"""A stream whose worker has been silent this long is given up."""
_HEAD = "~"
_PAGE = 16
_LEAST_ENTRY_BYTES = 4096
"""What a small entry counts as, which also bounds the number of entries."""
_INTERRUPTED = RpcError(INTERNAL_ERROR, "The worker stopped before it answered: send it again")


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

    def __init__(self, session: LoggedSession, call: McpCall) -> None:
        self.session = session
        self.stream = secrets.token_hex(8)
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


class _Head(NamedTuple):
    request_id: Id
    logged: int
    alive_until: float | None
    """None once the response is logged."""


@dataclass(slots=True)
class _Ledger:
    """The entries that this worker keeps for one caller: expiry, key and size."""

    entries: deque[tuple[float, str, int]] = field(default_factory=deque)
    size: int = 0


class _JournalRecorder(Recorder):
    def __init__(self, journal: "Journal", session: LoggedSession, call: McpCall) -> None:
        super().__init__(session, call)
        self._journal = journal
        self._request_id = call.id
        self._unsaved: list[bytes] = []
        self._unsaved_bytes = self._count = 0
        self._over = False
        self._saved_at: float | None = None
        self._batch: asyncio.Task[None] | None = None

    async def log(self, message: bytes | None, *, last: bool) -> str:
        if self._unsaved_bytes > MAX_BACKLOG:
            await self.saved()
        if message is not None:
            self._unsaved.append(message)
            self._unsaved_bytes += len(message)
            self._count += 1
        self._over = self._over or last
        self._batch = self._journal.save_soon(self)
        return str(self._count)

    async def saved(self) -> None:
        if self._batch is not None:
            await asyncio.shield(self._batch)

    def tick(self) -> None:
        due = min(LEASE_SECONDS, self._journal.seconds) / 3
        if self._saved_at is not None and time.time() - self._saved_at > due:
            self._batch = self._journal.save_soon(self)

    def take_writes(self) -> list[Operation]:
        prefix, now = _prefix(self.session, self.stream), time.time()
        head = (self._request_id, self._count, None if self._over else now + LEASE_SECONDS)
        writes: list[Operation] = []
        if not self._over or self._saved_at is not None:
            writes.append(Put(prefix + _HEAD, encode(head), self._journal.seconds))
        if self._unsaved:
            # An empty last line marks the end, so a quick call needs no head.
            lines = b"\n".join([*self._unsaved, b""] if self._over else self._unsaved)
            writes.append(self._journal.entry(self.session, prefix, self._count, lines))
            if self._saved_at is not None:
                writes.append(signal("wake", self.session.id, self.stream))
        self._unsaved, self._unsaved_bytes, self._saved_at = [], 0, now
        return writes


class Journal:
    """The default log of events, in the server's store.

    A request's events go to the client first, and to the store a moment later, many in one commit.
    A run of events is one entry, keyed by the number of its last. Then comes the stream's head.
    """

    def __init__(self, runtime: Runtime, streams: Streams) -> None:
        self.seconds = streams.options.event_seconds
        self._runtime = runtime
        self._streams = streams
        self._ledgers: dict[str | None, _Ledger] = {}
        self._unsaved: set[_JournalRecorder] = set()
        self._dropped: list[Delete] = []
        self._gathering: asyncio.Task[None] | None = None
        self._latest: asyncio.Task[None] | None = None

    def recorder(self, session: LoggedSession, call: McpCall) -> Recorder:
        return _JournalRecorder(self, session, call)

    async def push(self, session: LoggedSession, message: bytes) -> None:
        def append(record: SessionRecord) -> list[Operation]:
            record.sent += 1
            entry = self.entry(session, _prefix(session, STANDALONE), record.sent, message)
            return [entry, signal("wake", session.id, STANDALONE)]

        await session.edit(append)
        if self._dropped:
            await asyncio.shield(self._next_batch())

    async def start(self, session: LoggedSession, record: SessionRecord) -> str:
        if record.delivered < record.sent and (
            rows := await self._rows(_prefix(session, STANDALONE), record.delivered + 1, 1)
        ):
            return str(int(rows[0][0]) - 1)
        return str(record.sent)

    def delivered(self, record: SessionRecord, position: str) -> None:
        record.delivered = max(record.delivered, int(position))

    async def after(self, session: LoggedSession, stream: str, position: str) -> EventPage:
        if not (position.isascii() and position.isdigit() and len(position) <= 12):
            raise EventsGone
        prefix, seen = _prefix(session, stream), int(position)
        if stream != STANDALONE:
            return _read(await self._rows_once_saved(prefix, seen), seen)
        if (sent := (await session.profile()).sent) == seen:
            return EventPage([])
        page = _read(await self._rows(prefix, seen + 1, _PAGE), seen)
        if sent < seen or not page.events:
            raise EventsGone
        return page

    def entry(self, session: LoggedSession, prefix: str, number: int, lines: bytes) -> Put:
        """Stores a run of events, and drops the caller's oldest to make room."""
        key, size = f"{prefix}{number:012}", max(len(lines), _LEAST_ENTRY_BYTES)
        ledger = self._ledgers.get(session.owner) or _Ledger()
        self._ledgers[session.owner] = ledger
        while ledger.entries and ledger.size + size > self._streams.options.max_event_bytes:
            _, oldest, freed = ledger.entries.popleft()
            ledger.size -= freed
            self._dropped.append(Delete(oldest))
        ledger.entries.append((time.time() + self.seconds, key, size))
        ledger.size += size
        self._streams.ticker.add(self)
        return Put(key, lines, self.seconds)

    def save_soon(self, recorder: _JournalRecorder) -> asyncio.Task[None]:
        self._unsaved.add(recorder)
        return self._next_batch()

    def tick(self, seconds: float) -> None:
        now = time.time()
        for owner, ledger in list(self._ledgers.items()):
            while ledger.entries and ledger.entries[0][0] < now:
                ledger.size -= ledger.entries.popleft()[2]
            if not ledger.entries:
                del self._ledgers[owner]
        if not self._ledgers:
            self._streams.ticker.remove(self)

    def _next_batch(self) -> asyncio.Task[None]:
        if self._gathering is None or self._gathering.done():
            self._gathering = self._latest = asyncio.create_task(self._save(self._latest))
        return self._gathering

    async def _save(self, previous: asyncio.Task[None] | None) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        if previous is not None and not previous.done():
            await asyncio.wait([previous])
        recorders, self._unsaved, self._gathering = self._unsaved, set(), None
        writes = [write for recorder in recorders for write in recorder.take_writes()]
        dropped, self._dropped = self._dropped, []
        try:
            await self._runtime.store.commit([*writes, *dropped], durable=False)
        except StoreUnavailable:
            log.warning("The store is out of reach: %d streams cannot be resumed", len(recorders))

    async def _rows(self, prefix: str, first: int, limit: int) -> list[tuple[str, bytes]]:
        after = f"{prefix}{first - 1:012}" if first else None
        rows = await self._runtime.store.scan(prefix, after=after, limit=limit)
        return [(key.removeprefix(prefix), value) for key, value in rows]

    async def _rows_once_saved(self, prefix: str, seen: int) -> list[tuple[str, bytes]]:
        """A client can be back before the first commit of its stream has landed."""
        for pause in (0.01, 0.05, 0.2, 0.5, 1, 0):
            if rows := await self._rows(prefix, seen, _PAGE):
                return rows
            await asyncio.sleep(pause)
        raise EventsGone


def _prefix(session: LoggedSession, stream: str) -> str:
    return f"mcp/event/{session.id}/{stream}/"


def _read(rows: list[tuple[str, bytes]], seen: int) -> EventPage:
    events: list[tuple[str, bytes]] = []
    for name, value in rows:
        if name == _HEAD:
            head = _Head(*decode(value))
            if head.logged > seen:
                raise EventsGone
            if head.alive_until is not None and head.alive_until < time.time():
                failure = error_message(head.request_id, _INTERRUPTED)
                return EventPage([*events, (str(seen + 1), failure)], over=True)
            return EventPage(events, over=head.alive_until is None)
        lines = value.removesuffix(b"\n").split(b"\n")
        first = int(name) - len(lines) + 1
        if first > seen + 1:
            raise EventsGone
        events += [(str(n), line) for n, line in enumerate(lines, first) if n > seen]
        seen = int(name)
        if value.endswith(b"\n"):
            return EventPage(events, over=True)
    return EventPage(events)
