"""Sessions as a worker sees them: a cache that signals from the other workers keep true."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile

from adcp_http.exchange import Exchange
from adcp_http.json import Json, decode, encode
from adcp_http.runtime import Runtime
from adcp_http.store import Check, Conflict, Delete, Operation, Put, StoreUnavailable, key_of
from adcp_http.transports.jsonrpc import Id
from adcp_http.transports.mcp.call import Channel, Peer, Profile
from adcp_http.transports.mcp.sessions.events import EventLog, Journal
from adcp_http.transports.mcp.sessions.records import (
    CHANNEL,
    Edit,
    SessionEnded,
    SessionRecord,
    SessionRecords,
    signal,
)
from adcp_http.transports.mcp.signals import Signals
from adcp_http.transports.sse import EventStream, Streams, event

_UNANSWERED = b"?"
_MAX_SIGNAL = 2000


class Session(Peer):
    """Holds only what every call needs. The rest stays in the store."""

    __slots__ = (
        "_lock", "_waiters", "doubts", "ended", "fresh_until", "id", "legacy", "legacy_stream",
        "owner", "sessions", "version",
    )  # fmt: skip

    def __init__(self, sessions: "Sessions", id: str) -> None:
        super().__init__()
        self.sessions = sessions
        self.id = id
        self.owner: str | None = None
        self.version = ""
        self.legacy = self.ended = False
        self.fresh_until = 0.0
        """Until then, calls need no look at the store."""
        self.doubts = 0
        self.legacy_stream: EventStream | None = None
        self._waiters: dict[asyncio.Event, str] = {}
        self._lock: asyncio.Lock | None = None

    @property
    def busy(self) -> bool:
        return bool(self.calls or self._waiters)

    def learn(self, record: SessionRecord) -> None:
        self.owner, self.version, self.legacy = record.owner, record.version, record.legacy
        self.fresh_until = record.renewed + self.sessions.records.fresh_seconds

    def doubt(self) -> None:
        """The store may know better by now."""
        self.doubts += 1
        self.fresh_until = 0
        self.wake()

    def finish(self) -> None:
        self.ended = True
        self.doubt()
        self.cancel_here()

    @contextmanager
    def waiting(self, name: str) -> Iterator[asyncio.Event]:
        """An event that is set when any worker has news of the stream or request `name`."""
        woken = asyncio.Event()
        self._waiters[woken] = name
        try:
            yield woken
        finally:
            del self._waiters[woken]

    def wake(self, name: str | None = None) -> None:
        for woken, awaited in self._waiters.items():
            if name in (None, awaited):
                woken.set()

    async def edit(self, edit: Edit) -> SessionRecord:
        # Taking turns here leaves only other workers to collide with in the store.
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:
            return await self.sessions.records.change(self.id, edit)

    async def profile(self) -> SessionRecord:
        return await self.sessions.records.read(self.id)

    async def change(self, edit: Callable[[Profile], object]) -> None:
        def apply(record: SessionRecord) -> list[Operation]:
            version = record.version
            edit(record)
            return [signal("changed", self.id)] if record.version != version else []

        self.version = (await self.edit(apply)).version

    async def send(self, message: bytes) -> None:
        if (stream := self.legacy_stream) is not None:
            stream.write(event(message))
            await stream.pace()
        else:
            with suppress(SessionEnded):
                await self.sessions.log_of(self).push(self, message)

    async def cancel(self, id: Id) -> None:
        if not self.cancel_here(id) and len(detail := encode(id)) <= _MAX_SIGNAL:
            await self.sessions.commit(signal("cancel", self.id, detail.decode()))

    async def ask(self, channel: Channel, id: str, request: bytes) -> Json:
        key, patience = self._answer_key(id), self.sessions.options.session_idle_seconds
        with self.waiting(id) as woken:
            await self.sessions.commit(Put(key, _UNANSWERED, patience))
            await channel.send(request)
            answer: bytes | None = _UNANSWERED
            async with asyncio.timeout(patience):
                while answer in (_UNANSWERED, None):
                    await woken.wait()
                    woken.clear()
                    [answer] = await self.sessions.runtime.store.get(key)
        await self.sessions.commit(Delete(key))
        response: Json = decode(answer or b"")
        return response

    async def answered(self, id: Id, response: Json) -> None:
        if isinstance(id, str) and id.isascii():
            key = self._answer_key(id)
            answer = Put(key, encode(response), self.sessions.options.event_seconds)
            with suppress(Conflict):  # nobody asked
                await self.sessions.commit(
                    Check(key, _UNANSWERED), answer, signal("wake", self.id, id)
                )

    def _answer_key(self, id: str) -> str:
        return key_of("mcp", "answer", self.id, id)


_ID = re.compile(r"[0-9a-f]{32}")


class Sessions:
    def __init__(self, runtime: Runtime, streams: Streams) -> None:
        self.runtime = runtime
        self.options = streams.options
        self.records = SessionRecords(runtime, self.options)
        self.journal = Journal(runtime, streams)
        self.events: EventLog = self.journal
        if self.options.event_store is not None:
            from adcp_http.transports.mcp.sessions.sdk_events import SdkEvents

            self.events = SdkEvents(runtime, self.options.event_store)
        self._ticker = streams.ticker
        self._signals = Signals(runtime, CHANNEL, self._hear)
        self._cache: dict[str, Session] = {}
        """In the order of their last look at the store."""

    def __len__(self) -> int:
        """How many sessions this worker has in memory."""
        return len(self._cache)

    async def open(self, http: Exchange, profile: Profile, *, legacy: bool = False) -> Session:
        await self._listen()
        record = SessionRecord(
            version=profile.version,
            client=profile.client,
            capabilities=profile.capabilities,
            topics=profile.topics,
            owner=http.auth_info.principal if http.auth_info else None,
            address=http.ip,
            renewed=time.time(),
            legacy=legacy,
        )
        session = Session(self, await self.records.create(record))
        session.learn(record)
        self._keep(session)
        return session

    def cached(self, id: str, http: Exchange, *, legacy: bool = False) -> Session | None:
        """The caller's session, if that can be told without the store."""
        session = self._cache.get(id)
        if (
            session is not None
            and session.fresh_until > time.time()
            and session.owner == (http.auth_info.principal if http.auth_info else None)
            and session.legacy is legacy
            and self._signals.loop is asyncio.get_running_loop()
        ):
            return session
        return None

    async def find(
        self, id: str, http: Exchange, *, legacy: bool = False, unsigned: bool = False
    ) -> Session:
        """The caller's session, or `SessionEnded`.

        With `unsigned`, a request with no credentials also finds one that a signature took.
        """
        if session := self.cached(id, http, legacy=legacy):
            return session
        if not _ID.fullmatch(id):
            raise SessionEnded
        await self._listen()
        session = self._cache.get(id) or Session(self, id)
        self._keep(session)  # first, so that a signal which overtakes the reading finds it
        principal = http.auth_info.principal if http.auth_info else None
        record = await self._refresh(session, principal, legacy, signed=_only_signed(http))
        tolerated = unsigned and principal is None and record.signed
        if not (record.owner == principal or tolerated) or record.legacy is not legacy:
            raise SessionEnded
        return session

    async def end(self, session: Session) -> None:
        await self.records.delete(session.id)
        self._forget(session)

    async def announce(self, topic: str, message: bytes) -> None:
        """Sends a notification to every session that subscribes to `topic`."""
        async for id in self.records.watchers(topic):
            if (session := self._cache.get(id)) is None or not session.version:
                session = Session(self, id)
                with suppress(SessionEnded):
                    session.learn(await session.profile())
            await session.send(message)

    def log_of(self, session: Session) -> EventLog:
        return self.journal if session.legacy else self.events

    async def commit(self, *operations: Operation) -> None:
        await self.runtime.store.commit(operations, durable=False)

    def close(self) -> None:
        self._signals.stop()
        self._cache.clear()

    def tick(self, seconds: float) -> None:
        now = time.time()
        for session in list(takewhile(lambda each: each.fresh_until < now, self._cache.values())):
            if session.busy:
                self._keep(session)
                self._ticker.spawn(self._renew(session))
            else:
                del self._cache[session.id]
        if not self._cache:
            self._cache.clear()  # gives back the table
            self._ticker.remove(self)

    async def _listen(self) -> None:
        if self._signals.loop is not asyncio.get_running_loop():
            if self._signals.loop is not None:
                self._cache.clear()  # what they hold belongs to the former loop
            await self._signals.start()

    async def _refresh(
        self, session: Session, principal: str | None, legacy: bool, *, signed: bool = False
    ) -> SessionRecord:
        doubts = session.doubts
        try:
            record = await session.profile()
            if record.legacy is legacy and record.owner is None and principal is not None:
                record = await self.records.adopt(session.id, principal, signed=signed)
            due = record.renewed + self.records.fresh_seconds <= time.time()
            if due and record.owner == principal:
                record = await session.edit(lambda _: None)
        except SessionEnded:
            self._forget(session)
            raise
        if session.ended:
            raise SessionEnded
        session.learn(record)
        if session.doubts != doubts:
            session.fresh_until = 0
        self._keep(session)
        return record

    async def _renew(self, session: Session) -> None:
        with suppress(SessionEnded, StoreUnavailable):
            await self._refresh(session, session.owner, session.legacy)

    def _keep(self, session: Session) -> None:
        self._cache.pop(session.id, None)
        self._cache[session.id] = session
        self._ticker.add(self)

    def _forget(self, session: Session) -> None:
        self._cache.pop(session.id, None)
        session.finish()

    def _hear(self, message: str | None) -> None:
        if message is None:
            for each in self._cache.values():
                each.doubt()
            return
        kind, id, detail = message.split(" ", 2)
        if (session := self._cache.get(id)) is None:
            return
        if kind == "wake":
            session.wake(detail)
        elif kind == "cancel":
            session.cancel_here(decode(detail))
        elif kind == "end":
            self._forget(session)
        else:
            session.doubt()


def _only_signed(http: Exchange) -> bool:
    """Clients sign the calls that need it, where they send a token with every request."""
    names = http.fields.keys()
    return b"signature" in names and names.isdisjoint((b"authorization", b"x-adcp-auth"))
