"""Trying a commit again: after another worker got there first, and through an outage."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Generic, NamedTuple, TypeVar

from adcp_http.concurrency import background_tasks, pauses
from adcp_http.store.base import Check, Conflict, Operation, Put, Store, StoreUnavailable

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LONGEST_PAUSE_SECONDS = 0.5
_LONGEST_BACKLOG = 10_000
_RECEIPT_SECONDS = 900


class Update(NamedTuple, Generic[Result]):
    result: Result
    operations: Sequence[Operation] = ()
    durable: bool = True


async def update(
    store: Store, key: str, decide: Callable[[bytes | None], Update[Result]]
) -> Result:
    """Commits what `decide` makes of the key's value, asking it again if that has changed."""
    while True:
        [stored] = await store.get(key)
        result, operations, durable = decide(stored)
        try:
            if operations:
                await store.commit([Check(key, stored), *operations], durable=durable)
        except Conflict:
            continue
        return result


async def get_or_create(store: Store, key: str, create: Callable[[], bytes]) -> bytes:
    """Every worker gets the value of the one that came first."""

    def decide(stored: bytes | None) -> Update[bytes]:
        return Update(new := create(), [Put(key, new)]) if stored is None else Update(stored)

    return await update(store, key, decide)


def only_once(prefix: str, operations: Sequence[Operation]) -> list[Operation]:
    """A commit that fails may have landed. With this receipt, its repeat raises `Conflict`."""
    receipt = prefix + secrets.token_hex(12)
    return [Check(receipt, None), Put(receipt, b"1", _RECEIPT_SECONDS), *operations]


async def through_outage(commit: Callable[[], Awaitable[Result]], seconds: float) -> Result:
    """Raises `StoreUnavailable` only if the store stays out for that long.

    A commit that fails may have landed, so it must be safe to repeat: let it check what it changes.
    """
    give_up_at = time.monotonic() + seconds
    waits = pauses(longest=_LONGEST_PAUSE_SECONDS)
    while True:
        try:
            return await commit()
        except StoreUnavailable:
            if time.monotonic() >= give_up_at:
                raise
        await asyncio.sleep(next(waits))


Commit = Callable[[], Awaitable[object]]


class Backlog:
    """Commits that nobody waits for any more, repeated until the store is back."""

    def __init__(self) -> None:
        self._commits = deque[Commit]()
        self._due_on: asyncio.AbstractEventLoop | None = None

    def add(self, commit: Commit) -> None:
        # The first are those that were running when the store went, and so matter most.
        if len(self._commits) < _LONGEST_BACKLOG:
            self._commits.append(commit)
        if self._due_on is not asyncio.get_running_loop():
            self._try_later()

    def _try_later(self) -> None:
        self._due_on = loop = asyncio.get_running_loop()
        loop.call_later(
            _LONGEST_PAUSE_SECONDS, lambda: background_tasks.spawn(self._try()), context=Context()
        )

    async def _try(self) -> None:
        while self._commits:
            try:
                await self._commits[0]()
            except StoreUnavailable:
                self._commits.rotate(-1)
                self._try_later()
                return
            except Conflict:
                pass  # It had landed, or is no longer needed.
            except Exception:
                log.exception("Could not record the outcome of a call")
            self._commits.popleft()
        self._due_on = None
