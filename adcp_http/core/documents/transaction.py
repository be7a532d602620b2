"""Gathers a call's document reads and writes, and commits them as one."""

from collections.abc import Coroutine, Sequence
from functools import cached_property
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any, Self

import msgspec

from adcp_http.core.documents.holds import Holds
from adcp_http.core.documents.listings import Entry
from adcp_http.core.documents.records import Record, read_record, replacing, value_in
from adcp_http.store import Check, Conflict, Operation, Store
from adcp_http.store.counters import expiry_after
from adcp_http.webhooks.outbox import DELIVERIES, Progress, queueing, read_delivery


class DocumentChanged(Exception):
    """A document changed between being read and the commit, so nothing was written."""

    def __init__(self, key: str) -> None:
        super().__init__(f"{key} changed after it was read: use hold() to prevent this")
        self.key = key


class Write(msgspec.Struct):
    id: str
    value: msgspec.Raw
    index: dict[str, Any] | None
    """None keeps the index that the document has."""
    ttl: float | None
    sandbox: bool | None = None
    """None leaves it to the account at work."""
    listing: Entry | None = None
    """None keeps the listing that the document has."""


class Transaction:
    """Whoever opens one ends it, with `async with` or `end`. Ending commits nothing."""

    def __init__(self, store: Store, lease_seconds: float) -> None:
        self.store = store
        self.writes: dict[str, Write | None] = {}
        """By key: documents, and under `DELIVERIES` webhooks, which so share their fate."""
        self.sandbox: bool | None = None
        """The kind of account at work, if there is one."""
        self.rerunnable = False
        """If so, a change shows only at the commit: no part of one run lives on into the next."""
        self.steps: list[Coroutine[Any, Any, Any]] = []
        """The reads and writes that were asked for, whether or not anyone awaited them."""
        self.read_next: list[str] = []
        """Keys that the next read takes along."""
        self.opens_task = False
        self._ended = False
        self._committing = False
        self._lease_seconds = lease_seconds
        self._reads: dict[str, bytes | None] = {}
        self._has_held = False

    @cached_property
    def _holds(self) -> Holds:
        return Holds(self.store, self._lease_seconds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.end()

    async def end(self) -> None:
        """Lets go of what is held, and refuses the writes of code that outlives its call."""
        self._ended = True
        if self._has_held:
            await self.release_holds()

    def another(self) -> "Transaction":
        """A transaction on the same store that commits apart from this one."""
        return Transaction(self.store, self._lease_seconds)

    async def read(self, *keys: str) -> list[Record | None]:
        """The documents as this transaction sees them: its own writes over the store's."""
        await self._fetch(keys)
        return [self._current(key, _parsed(self._reads[key])) for key in keys]

    async def texts(self, keys: Sequence[str]) -> list[msgspec.Raw | None]:
        """Like `read`, but gives only the JSON that was put."""
        await self._fetch(keys)
        return list(map(self._text, keys))

    def _text(self, key: str) -> msgspec.Raw | None:
        if key in self.writes:
            return write.value if (write := self.writes[key]) else None
        return value_in(stored) if (stored := self._reads[key]) else None

    async def _fetch(self, keys: Sequence[str]) -> None:
        if self.read_next:
            keys, self.read_next = [*self.read_next, *keys], []
        if unread := [key for key in keys if key not in self._reads]:
            for key, stored in zip(unread, await self.store.get(*unread), strict=True):
                self._reads.setdefault(key, stored)

    def write(self, key: str, write: Write | None) -> None:
        self._require_open()
        if write and key in self.writes:
            earlier = self.writes[key]
            if write.index is None:
                write.index = earlier.index if earlier else {}
            if write.sandbox is None and earlier:
                write.sandbox = earlier.sandbox
            if write.listing is None and earlier:
                write.listing = earlier.listing
        self.writes[key] = write

    async def hold(self, key: str) -> None:
        self._require_open()
        if key not in self._holds:
            taken = await self._take_holds([key])
            self._require_open()
            seen = [] if self.rerunnable else [key for key in taken if key in self._reads]
            if changed := await self._changed(seen):
                raise DocumentChanged(changed[0])

    async def commit(self, also: Sequence[Operation] = (), *, durable: bool = True) -> None:
        """Raises `DocumentChanged`, or `Conflict` for a failed check among `also`."""
        self.require_awaited()
        reads = dict(self._reads)
        # A document that was written unread is most likely new, so that is tried first.
        unread: dict[str, bytes | None] = {key: None for key in self.writes if key not in reads}
        self._committing, first_try = True, True
        try:
            while True:
                try:
                    operations = [*also, *self._operations(reads | unread)]
                    await self.store.commit(operations, durable=durable)
                    break
                except Conflict as conflict:
                    if conflict.key in reads:
                        raise DocumentChanged(conflict.key) from None
                    if conflict.key not in unread and not self._holds.blocked(conflict):
                        raise
                    if not (first_try and conflict.key in unread):
                        await self._take_holds(list(self.writes))
                first_try = False
                unread = dict(zip(unread, await self.store.get(*unread), strict=True))
        finally:
            self._committing = False
        if self._has_held:
            self._holds.ended()
        self.discard()

    def require_awaited(self) -> None:
        if self.steps:
            require_awaited(self.steps)

    def discard(self) -> None:
        self._reads.clear()
        self.writes.clear()
        self.steps.clear()
        self.read_next.clear()
        self.opens_task = False

    async def start_again(self, changed: DocumentChanged) -> None:
        """Prepares a rerun that cannot lose the same race, by holding what it will touch."""
        overtaken = await self._changed([key for key in self._reads if key != changed.key])
        wanted = [changed.key, *overtaken, *self.writes, *self._holds.keys]
        self.discard()
        if not all(key in self._holds for key in wanted):
            await self._holds.release()
            await self._take_holds(wanted)

    async def release_holds(self) -> None:
        await self._holds.release()

    async def _take_holds(self, keys: list[str]) -> list[str]:
        self._has_held = True
        try:
            return await self._holds.take(keys)
        finally:
            if self._ended:  # A thread or task that the handler left behind was still waiting.
                await self._holds.release()

    async def _changed(self, keys: list[str]) -> list[str]:
        """Those of these documents that are no longer as they were read."""
        seen = [self._reads[key] for key in keys]
        stored = await self.store.get(*keys)
        return [key for key, then, now in zip(keys, seen, stored, strict=True) if then != now]

    def _operations(self, before: dict[str, bytes | None]) -> list[Operation]:
        operations: list[Operation] = [Check(key, stored) for key, stored in before.items()]
        operations += self._holds.operations(self.writes)
        for key, write in self.writes.items():
            if write and key.startswith(DELIVERIES):
                operations += queueing(write.id, read_delivery(write.value), Progress())
                continue
            old = _parsed(before[key])
            operations += replacing(key, old, self._current(key, old), write.ttl if write else None)
        return operations

    def _current(self, key: str, old: Record | None) -> Record | None:
        if key not in self.writes:
            return old
        if (write := self.writes[key]) is None:
            return None
        index = write.index if write.index is not None else old.index if old else {}
        sandbox = old.sandbox and self.sandbox is not False if old else bool(self.sandbox)
        if write.sandbox is not None:
            sandbox = write.sandbox
        if listing := write.listing or (old.listing if old else None):
            listing = msgspec.structs.replace(listing, expiry=expiry_after(write.ttl))
        return Record(write.id, write.value, index, sandbox, listing)

    def _require_open(self) -> None:
        if self._ended or self._committing:
            raise RuntimeError(
                "This call has ended, so the write would be lost: "
                "use server.store_for(principal) or server.shared outside a call"
            )


def _parsed(stored: bytes | None) -> Record | None:
    return None if stored is None else read_record(stored)


def not_begun(steps: list[Coroutine[Any, Any, Any]]) -> list[Coroutine[Any, Any, Any]]:
    return [step for step in steps if getcoroutinestate(step) == CORO_CREATED]


def require_awaited(steps: list[Coroutine[Any, Any, Any]]) -> None:
    """A forgotten `await` would otherwise confirm a booking that was never stored."""
    if idle := not_begun(steps):
        for step in idle:
            step.close()
        name = getattr(idle[0], "__name__", "")
        raise RuntimeError(f"An await is missing before .{name}(), so nothing is stored")
