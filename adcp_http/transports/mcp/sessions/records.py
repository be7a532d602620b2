"""Sessions as the store holds them: expiry, owners, caps and subscriptions."""

import hashlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from ipaddress import IPv6Network
from typing import NamedTuple

import msgspec

from adcp_http.exchange import Refusal
from adcp_http.json import encode
from adcp_http.runtime import Runtime
from adcp_http.store import Add, Delete, Notify, Operation, Put, key_of, scan_all
from adcp_http.store.retries import Update, update
from adcp_http.transports.mcp.call import Profile
from adcp_http.transports.options import TransportOptions

CHANNEL = "mcp.sessions"


class SessionRecord(Profile, omit_defaults=True, kw_only=True):
    owner: str | None
    address: str
    renewed: float
    legacy: bool = False
    signed: bool = False
    """Its owner took it with a signature alone, and so sends some messages unsigned."""
    sent: int = 0
    """How many messages were sent outside any request."""
    delivered: int = 0
    listener: int = 0
    """Counts the GET streams; only the latest delivers."""


Edit = Callable[[SessionRecord], Sequence[Operation] | None]
_decode = msgspec.json.Decoder(SessionRecord).decode


class SessionEnded(Refusal):
    """Also what a caller is told of a session that is someone else's."""

    def __init__(self) -> None:
        super().__init__(404, "bad_request", "No such session: send initialize to start a new one")


class _Cap(NamedTuple):
    group: str
    limit: int
    setting: str


def signal(kind: str, id: str, detail: str = "") -> Notify:
    return Notify(CHANNEL, f"{kind} {id} {detail}")


class SessionRecords:
    """A record is renewed at most four times in an idle period, so most calls write nothing.

    Expiry runs no code, so the caps count sessions by the period of their last renewal, in
    counters that expire too. An abandoned session is counted for up to one period too long.
    """

    def __init__(self, runtime: Runtime, options: TransportOptions) -> None:
        self._runtime = runtime
        self._options = options
        self.fresh_seconds = options.session_idle_seconds / 4
        self._lifetime = options.session_idle_seconds + self.fresh_seconds

    async def create(self, record: SessionRecord) -> str:
        id = secrets.token_hex(16)
        stored = Put(_key(id), encode(record), self._lifetime)
        operations = [stored, *self._tally(record, 1), *self._watches(id, record)]
        try:
            self._enforce_caps(record, await self._runtime.store.commit(operations, durable=False))
        except Refusal:
            await self.delete(id)
            raise
        return id

    async def read(self, id: str) -> SessionRecord:
        [stored] = await self._runtime.store.get(_key(id))
        if stored is None:
            raise SessionEnded
        return _decode(stored)

    async def change(self, id: str, edit: Edit) -> SessionRecord:
        """Applies `edit`, in one commit with the operations that it returns, and renews if due."""

        def decide(stored: bytes | None) -> Update[SessionRecord]:
            if stored is None:
                raise SessionEnded
            old, new, now = _decode(stored), _decode(stored), time.time()
            operations = list(edit(new) or ())
            if now >= new.renewed + self.fresh_seconds:
                new.renewed = now
            if new == old and not operations:
                return Update(new)
            if (new.owner, new.renewed, new.topics) != (old.owner, old.renewed, old.topics):
                operations += [*self._unlist(id, old), *self._count(new, 1)]
                operations += self._watches(id, new)
            put = Put(_key(id), encode(new), new.renewed + self._lifetime - now)
            return Update(new, [put, *operations], durable=False)

        return await update(self._runtime.store, _key(id), decide)

    async def adopt(self, id: str, principal: str, *, signed: bool) -> SessionRecord:
        """Gives a session that has no owner yet to this caller."""

        def take(record: SessionRecord) -> list[Operation]:
            if record.owner is not None:
                return []
            record.owner, record.signed = principal, signed
            record.listener += 1  # a stream opened without credentials hears no more
            return [signal("changed", id)]

        claim = SessionRecord(version="", owner=principal, address="", renewed=time.time())
        counts = await self._runtime.store.commit(self._tally(claim, 0), durable=False)
        self._enforce_caps(claim, counts, to_come=1)
        return await self.change(id, take)

    async def delete(self, id: str) -> None:
        def decide(stored: bytes | None) -> Update[None]:
            if stored is None:
                return Update(None)
            unlisted = self._unlist(id, _decode(stored))
            return Update(None, [Delete(_key(id)), *unlisted, signal("end", id)], durable=False)

        await update(self._runtime.store, _key(id), decide)

    async def owned_by(self, principal: str) -> AsyncIterator[str]:
        """The ids of a caller's sessions. It reads every session."""
        async for key, stored in scan_all(self._runtime.store, _key("")):
            if _decode(stored).owner == principal:
                yield key.removeprefix(_key(""))

    async def watchers(self, topic: str) -> AsyncIterator[str]:
        """The ids of the sessions that subscribe to a topic."""
        prefix = _watch_key(topic, "")
        async for key, _ in scan_all(self._runtime.store, prefix):
            yield key.removeprefix(prefix)

    async def count(self) -> dict[str, tuple[int, int]]:
        """The sessions of known and of anonymous callers, each with the most there may be."""
        options, period = self._options, int(time.time() // self._lifetime)
        found = {}
        for callers, group, limit in (
            ("known", "all", options.max_sessions),
            ("anonymous", "anonymous", options.max_anonymous_sessions),
        ):
            keys = _count_key(period, group), _count_key(period - 1, group)
            counts = await self._runtime.store.get(*keys)
            found[callers] = max(sum(int(each or 0) for each in counts), 0), limit
        return found

    def _caps(self, record: SessionRecord) -> tuple[_Cap, _Cap]:
        """The client's own cap, then the one it shares."""
        options = self._options
        if record.owner is None:
            own = key_of("address", _subnet(record.address))
            return (
                _Cap(own, options.max_sessions_per_address, "MCP_MAX_SESSIONS_PER_ADDRESS"),
                _Cap("anonymous", options.max_anonymous_sessions, "MCP_MAX_ANONYMOUS_SESSIONS"),
            )
        own = key_of("caller", record.owner)
        return (
            _Cap(own, options.max_sessions_per_caller, "MCP_MAX_SESSIONS_PER_CALLER"),
            _Cap("all", options.max_sessions, "MCP_MAX_SESSIONS"),
        )

    def _count(self, record: SessionRecord, amount: int, periods_ago: int = 0) -> list[Operation]:
        period = int(record.renewed // self._lifetime) - periods_ago
        return [
            Add(_count_key(period, cap.group), amount, 2 * self._lifetime)
            for cap in self._caps(record)
        ]

    def _tally(self, record: SessionRecord, amount: int) -> list[Operation]:
        return [*self._count(record, amount), *self._count(record, 0, periods_ago=1)]

    def _enforce_caps(self, record: SessionRecord, tally: Sequence[int], to_come: int = 0) -> None:
        own, shared = self._caps(record)
        if tally[0] + tally[2] + to_come > own.limit:
            problem = f"You hold too many sessions: end some with DELETE ({own.setting})"
            raise Refusal(429, "rate_limited", problem, retry_after=60)
        if tally[1] + tally[3] + to_come > shared.limit:
            problem = f"The agent holds all the sessions it may ({shared.setting})"
            raise Refusal(503, "unavailable", problem, retry_after=60)

    def _watches(self, id: str, record: SessionRecord) -> list[Operation]:
        topics = record.topics if record.owner is not None else ()
        return [Put(_watch_key(topic, id), b"1", self._lifetime) for topic in topics]

    def _unlist(self, id: str, record: SessionRecord) -> list[Operation]:
        watches = [Delete(_watch_key(topic, id)) for topic in record.topics]
        return [*self._count(record, -1), *watches]


def _subnet(address: str) -> str:
    """One IPv6 client has a whole subnet to send from."""
    with suppress(ValueError):
        return str(IPv6Network((address, 56), strict=False))
    return address


def _key(id: str) -> str:
    return f"mcp/session/{id}"


def _count_key(period: int, group: str) -> str:
    return f"mcp/count/{period}/{group}"


def _watch_key(topic: str, id: str) -> str:
    return f"mcp/watch/{hashlib.sha256(topic.encode()).hexdigest()}/{id}"
