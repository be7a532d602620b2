"""What one worker knows of the stored buyers that call it, and how it hears of a change.

It reads one counter while they call or hold a stream, and their records again when that moves.
Nothing depends on a notice or a timer, so an instance that was frozen is as safe as any.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import replace
from time import monotonic, time
from weakref import WeakValueDictionary

from adcp_http.caller import AuthInfo, Grant
from adcp_http.concurrency import TaskSet, Ticker, is_running
from adcp_http.exchange import Exchange, Refusal
from adcp_http.middleware.buyers import records
from adcp_http.middleware.buyers.limits import BuyerLimit
from adcp_http.middleware.buyers.records import BuyerRecord
from adcp_http.middleware.rate_limit import SharedCounts
from adcp_http.store import Put, Store, StoreUnavailable

log = logging.getLogger(__name__)

FRESH_SECONDS = 0.6
"""After this, a request has the store read again, and does not wait for that."""
USABLE_SECONDS = 1.6
"""After this, a request waits. So it is the longest that a change can go unnoticed."""
PATIENCE_SECONDS = 1.0
"""How long it waits, before the worker goes by what it last knew."""
SEEN_SECONDS = 60
_MOST_CALLERS = 10_000
_READ_AT_ONCE = 500


class Member:
    """One caller. It stays in the roster while it has a stream open."""

    def __init__(self, name: str, roster: "Roster") -> None:
        self.name = name
        self.is_loaded = False
        self.record: BuyerRecord | None = None
        self.limit: BuyerLimit | None = None
        self.grant = _Grant(self, roster)
        self.by_token: dict[bytes, AuthInfo] = {}
        self.seen_until = 0.0
        """Until then, the store need not be told again that it has called."""
        self.last_login: tuple[AuthInfo, AuthInfo] | None = None
        """What other credentials last said of it, and what we made of that."""


class _Grant(Grant):
    def __init__(self, member: Member, roster: "Roster") -> None:
        super().__init__()
        self._member = member
        self._roster = roster

    def watch(self, end: Callable[[], object]) -> Callable[[], None]:
        self._roster.ticker.add(self)
        return super().watch(end)

    def tick(self, seconds: float) -> None:
        if self.is_watched:
            self._roster.read_if_due()
        else:
            self._roster.ticker.remove(self)


class Roster:
    def __init__(
        self,
        store: Store,
        *,
        static_names: Collection[str],
        common_scopes: Sequence[str],
        serverless: bool,
    ) -> None:
        self.ticker = Ticker(FRESH_SECONDS / 2)
        self._store = store
        self._static_names = static_names
        self._common_scopes = common_scopes
        self._serverless = serverless
        self._counts = SharedCounts(store)
        self._members = WeakValueDictionary[str, Member]()
        self._recent: dict[str, Member] = {}
        self._by_token: dict[bytes, Member] = {}
        self._revision: bytes | None = None
        self._has_limits = self._is_out = False
        self._fresh_until = self._usable_until = 0.0
        self._reading: asyncio.Task[None] | None = None
        self._overdue: asyncio.Task[None] | None = None
        self._tasks = TaskSet()

    def admit_at_once(self, exchange: Exchange, token: bytes) -> bool:
        """Lets in the holder of a known token, unless something has to be awaited first."""
        member = self._by_token.get(token)
        if member is None:
            return False
        caller, now = member.by_token.get(token), monotonic()
        if caller is None or now >= member.seen_until or (caller.expires_at and caller.expired):
            return False
        if now >= self._fresh_until:
            if now >= self._usable_until or self._serverless:
                return False
            self.read_if_due()
        if member.limit is not None and not member.limit.count_at_once(exchange):
            return False
        exchange.auth_info = caller
        return True

    async def holder_of(self, token: bytes) -> AuthInfo | None:
        """Whose token it is. A new one is looked up, and so works at once on every worker."""
        if not records.looks_like_token(token):
            return None
        await self._catch_up()
        member, hash = self._by_token.get(token), records.hash_of(token)
        if member is None:
            [name] = await self._store.get(records.token_key(hash))
            if name is None:
                return None
            member = self._member(name.decode())
            await self._load([member])
        if member.name in self._static_names:
            log.error("The stored buyer %r is refused: MCP_AUTH_TOKENS has its name", member.name)
            return None
        record = member.record
        if record is None or not (held := [each for each in record.tokens if each.hash == hash]):
            self._by_token.pop(token, None)
            return None
        caller = AuthInfo(record.name, self._common_scopes, {}, held[0].expires_at, True)
        caller = self._as_stored(caller, member)
        self._by_token[token] = member
        if record.status == "active":
            member.by_token[token] = caller
        return caller

    async def admit(self, exchange: Exchange, caller: AuthInfo, count: bool = True) -> None:
        """Makes it the exchange's caller, on the terms that the store has for it, or refuses."""
        member = await self._find(caller.principal)
        record = member.record if member else None
        if record is not None and record.has_ended:
            raise Refusal(401, "auth_invalid", "The seller has revoked this caller's access")
        exchange.auth_info = self._as_stored(caller, member) if member else caller
        if member is None or record is None:
            return
        if monotonic() >= member.seen_until:
            await self._note_seen(member)
        if record.status == "suspended":
            raise Refusal(403, "forbidden", "The seller has suspended your access: ask them why")
        if count and member.limit is not None:
            await member.limit.count_more(exchange, 1)

    async def has_limits(self) -> bool:
        """Whether any buyer has a limit of its own."""
        await self._catch_up()
        return self._has_limits

    async def is_limited(self, principal: str) -> bool:
        member = await self._find(principal)
        return member is not None and member.limit is not None

    def read_if_due(self) -> None:
        if monotonic() >= self._fresh_until and not is_running(self._reading):
            self._reading = Context().run(self._tasks.spawn, self._read())

    async def close(self) -> None:
        await self.ticker.close()
        self._tasks.cancel()
        await self._tasks.finish()
        await self._counts.close()

    async def _find(self, principal: str) -> Member | None:
        member = self._recent.get(principal)
        if member is None:
            if principal in self._static_names or not records.can_be_stored(principal):
                return None
            member = self._member(principal)
        if monotonic() >= self._fresh_until:
            await self._catch_up()
        if not member.is_loaded and self._revision is not None:
            await self._load([member])
        return member

    def _member(self, name: str) -> Member:
        """It joins before its record is read, so that no change can slip in between."""
        if len(self._recent) >= _MOST_CALLERS:
            self._recent.clear()
            self._by_token.clear()
        member = self._members.get(name) or Member(name, self)
        self._recent[name] = self._members[name] = member
        return member

    def _as_stored(self, caller: AuthInfo, member: Member) -> AuthInfo:
        if member.last_login is None or member.last_login[0] is not caller:
            stored = replace(caller, grant=caller.grant or member.grant)
            if member.record is not None and member.record.scopes is not None:
                scopes = tuple(dict.fromkeys([*self._common_scopes, *member.record.scopes]))
                stored = replace(stored, scopes=scopes, all_scopes=False)
            member.last_login = caller, stored
        return member.last_login[1]

    async def _catch_up(self) -> None:
        self.read_if_due()
        if not is_running(reading := self._reading):
            return
        if self._serverless or (monotonic() >= self._usable_until and reading is not self._overdue):
            done, _ = await asyncio.wait([reading], timeout=PATIENCE_SECONDS)
            if not done:
                self._overdue = reading

    async def _read(self) -> None:
        as_of = monotonic()
        try:
            revision, limited = await self._store.get(records.REVISION, records.LIMITED)
            if revision != self._revision:
                await self._load(list(self._members.values()))
            self._revision, self._has_limits = revision, int(limited or 0) > 0
            self._is_out = False
        except StoreUnavailable:
            if not self._is_out and self._revision is not None:
                log.warning("The store failed: this worker goes by what it last knew of buyers")
            as_of, self._is_out = monotonic(), True
        self._fresh_until, self._usable_until = as_of + FRESH_SECONDS, as_of + USABLE_SECONDS

    async def _load(self, members: list[Member]) -> None:
        for start in range(0, len(members), _READ_AT_ONCE):
            some = members[start : start + _READ_AT_ONCE]
            values = await self._store.get(*(records.name_key(member.name) for member in some))
            for member, stored in zip(some, values, strict=True):
                member.is_loaded = True
                if stored is not None:
                    self._update(member, records.read_buyer(stored))

    def _update(self, member: Member, record: BuyerRecord) -> None:
        if member.record is not None and member.record.revision >= record.revision:
            return
        member.record, member.last_login = record, None
        member.by_token.clear()
        if record.limit is None or not record.is_limited:
            member.limit = None
        elif member.limit is None or member.limit.terms != record.limit:
            member.limit = BuyerLimit(record.name, record.limit, self._counts, self._serverless)
        ended, member.grant = member.grant, _Grant(member, self)
        ended.withdraw()

    async def _note_seen(self, member: Member) -> None:
        async def write() -> None:
            with suppress(StoreUnavailable):
                seen = Put(records.seen_key(member.name), b"%d" % time())
                await self._store.commit([seen], durable=False)

        member.seen_until = monotonic() + SEEN_SECONDS
        writing = self._tasks.spawn(write())
        if self._serverless:  # where nothing runs after the reply
            await asyncio.wait([writing], timeout=PATIENCE_SECONDS)
