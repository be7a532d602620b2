"""A connection for work on a whole store. It sees records as they lie, in service or not."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

import msgspec

from adcp_http.store.backends.base import CHECK, DELETE, PUT, Connection, Plan, Record, StoreRefused
from adcp_http.store.base import Check, Delete, Identity, Put, Store, StoreUnavailable
from adcp_http.store.batches import ABOVE_ASCII
from adcp_http.store.batching_store import BatchingStore
from adcp_http.store.connections import Primary, Reconnector, reworded
from adcp_http.store.identity import IDENTITY, PROBE, RECEIPTS, read_identity, replace_identity

T = TypeVar("T")

PATIENCE_SECONDS = 60

Entry = tuple[str, bytes, float | None]
"""The key, the value, and when it expires by `time.monotonic`, so no two clocks need agree."""


class Maintenance:
    def __init__(self, store: Store) -> None:
        if not (isinstance(store, BatchingStore) and store.persistent):
            raise ValueError(f"{store!r} is not a SQLite file, Redis or PostgreSQL")
        self.name = store.backend.name
        self.file = store.file
        self._reconnector = Reconnector(store.backend, Primary())
        self._connection: Connection | None = None
        self._identity: bytes | None = None

    async def close(self) -> None:
        """The next use connects afresh."""
        self._connection = None
        await self._reconnector.drop()

    async def run(self, action: Callable[[Connection], Awaitable[T]]) -> T:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                self._connection = self._connection or await self._reconnector.connected()
                return await action(self._connection)
        except Exception as error:
            raise reworded(error, self.name) from None

    def refusal(self, cause: object) -> StoreUnavailable:
        return reworded(StoreRefused(cause), self.name)

    def require_file(self) -> None:
        if self.file and not self.file.exists():
            raise ValueError(f"There is no store at {self.file}")

    async def identity(self) -> Identity | None:
        """From now on, nothing is written unless the identity is still this one."""

        async def read(connection: Connection) -> Identity | None:
            [self._identity] = await connection.get([IDENTITY])
            return None if self._identity is None else read_identity(self._identity)

        return await self.run(read)

    async def set_identity(self, identity: Identity) -> None:
        """It is durable, and so then is all that was written before it."""
        record = msgspec.json.encode(identity)
        if not await self.run(lambda store: replace_identity(store, self._identity, record)):
            raise self.changed()
        self._identity = record

    def changed(self) -> StoreUnavailable:
        return self.refusal("another process has changed its identity meanwhile: try again")

    async def pages(self) -> AsyncIterator[list[Entry]]:
        """All the records but those that are about this store itself."""

        async def start(connection: Connection) -> AsyncIterator[list[Record]]:
            return connection.dump()

        dump = await self.run(start)
        while (page := await self.run(lambda _: anext(dump, None))) is not None:
            if entries := [each for each in _timed(page) if not _is_the_stores_own(each[0])]:
                yield entries

    async def has_records(self) -> bool:
        async for _ in self.pages():
            return True
        return False

    async def has_key_under(self, prefix: str) -> bool:
        return any(await self.run(lambda store: store.scan([(prefix, prefix + ABOVE_ASCII, 1)])))

    async def look_up(self, keys: list[str]) -> list[Entry]:
        return _timed(await self.run(lambda connection: connection.look_up(keys)))

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[None]:
        stack = AsyncExitStack()
        await self.run(lambda connection: stack.enter_async_context(connection.snapshot()))
        try:
            yield
        finally:
            await self.run(lambda _: stack.aclose())

    async def write(self, commits: Iterable[Sequence[Check | Put | Delete]]) -> int:
        """Applies each commit whose checks pass, not durably, and says how many those were."""
        assert self._identity is not None
        steps, values, size, count = [], [], 0, 0
        for count, commit in enumerate(commits, 1):
            for each in commit:
                value = None if isinstance(each, Delete) else each.value
                length = -1 if value is None else len(value)
                ttl = each.ttl if isinstance(each, Put) else None
                steps.append((count, _KINDS[type(each)], each.key, size + 1, length, ttl))
                values.append(value or b"")
                size += max(length, 0)
        plan = Plan(steps, b"".join(values), False, 0, {IDENTITY: self._identity.decode()})
        outcome = await self.run(lambda connection: connection.apply(plan))
        if outcome is None:
            raise self.changed()
        return count - len(outcome.conflicts)


_KINDS = {Check: CHECK, Put: PUT, Delete: DELETE}


def putting(key: str, value: bytes, expires: float | None) -> Put:
    return Put(key, value, None if expires is None else expires - time.monotonic())


def _timed(records: list[Record]) -> list[Entry]:
    now = time.monotonic()
    return [(key, value, None if ttl is None else now + ttl) for key, value, ttl in records]


def _is_the_stores_own(key: str) -> bool:
    return key in (IDENTITY, PROBE) or key.startswith(RECEIPTS)
