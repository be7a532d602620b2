"""One session, as a worker sees it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from adcp_http.json import Json, decode, encode
from adcp_http.store import Check, Conflict, Delete, Operation, Put, key_of
from adcp_http.transports.jsonrpc import Id
from adcp_http.transports.mcp.call import Channel, Peer, Profile
from adcp_http.transports.mcp.sessions.records import Edit, SessionEnded, SessionRecord, signal
from adcp_http.transports.sse import EventStream, event

if TYPE_CHECKING:
    from adcp_http.transports.mcp.sessions.manager import Sessions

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
