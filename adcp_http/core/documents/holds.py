"""Exclusive use of documents, across workers, until a transaction ends."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from weakref import WeakValueDictionary

from adcp_http import concurrency
from adcp_http.concurrency import pauses
from adcp_http.core.errors import AdcpError
from adcp_http.store import Check, Conflict, Operation, Put, Store, StoreUnavailable
from adcp_http.store.leases import Lease

_WAITS = "wait/"
_FIRST_LOOK_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5


async def until_chosen(store: Store, waiter: bytes, wanted: str) -> None:
    """Returns if `waiter` is in a circle of waits, and is the one that must give way.

    `wanted` is the key of a hold, whose value names its holder.
    """
    notice = Put(_WAITS + waiter.decode(), wanted.encode(), 4 * _LONGEST_PAUSE_SECONDS)
    for pause in pauses(_FIRST_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS):
        await asyncio.sleep(pause)
        with suppress(StoreUnavailable):
            await store.commit([notice], durable=False)
            # Whoever waits for the lowest key holds a higher one, so it is out of order.
            if wanted == min(await _circle(store, waiter, wanted), default=None):
                return


async def _circle(store: Store, waiter: bytes, wanted: str) -> list[str]:
    """The holds through which `waiter` waits for itself, if it does."""
    path = [wanted]
    while holder := (await store.get(path[-1]))[0]:
        if holder == waiter:
            return path if len(path) > 1 else []
        (following,) = await store.get(_WAITS + holder.decode())
        if following is None or following.decode() in path:
            break
        path.append(following.decode())
    return []


_PREFIX = "hold/"
_PATIENCE_SECONDS = 60

# Calls in one worker queue here, in order, so that only the first of them polls the store.
_queues: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class Holds:
    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store = store
        self._lease_seconds = lease_seconds
        self._held: dict[str, tuple[Lease, asyncio.Lock]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._held

    @property
    def keys(self) -> list[str]:
        return list(self._held)

    async def take(self, keys: Iterable[str]) -> list[str]:
        """Waits for each document, and returns those that were not held all along.

        To end a deadlock it lets go of everything, and takes it all again in order.
        """
        wanted, taken = set(keys), set()
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS), self._one_at_a_time:
                while missing := sorted(wanted - self._held.keys()):
                    for key in missing:
                        if not await self._take_unless_deadlocked(key):
                            wanted.update(self._held)
                            await self.release()
                            break
                        taken.add(key)
        except TimeoutError:
            message = "What this request needs is busy. Try again shortly"
            raise AdcpError("SERVICE_UNAVAILABLE", message, retry_after=5) from None
        return list(taken)

    def operations(self, written: Iterable[str]) -> list[Operation]:
        """Ends our holds in a commit, and keeps that commit off what others hold."""
        held = self._held
        operations: list[Operation] = [Check(_PREFIX + k, None) for k in written if k not in held]
        for lease, _ in held.values():
            operations += lease.releasing()
        return operations

    def blocked(self, conflict: Conflict) -> bool:
        """Whether a hold failed the commit: another's, or one of ours that lapsed."""
        if not conflict.key.startswith(_PREFIX):
            return False
        self._let_go(conflict.key.removeprefix(_PREFIX))
        return True

    def ended(self) -> None:
        """Call when a commit with `operations` has gone through."""
        for key in self.keys:
            self._let_go(key)

    async def release(self) -> None:
        held, self._held = self._held, {}
        # In a task of its own, so that the next in line is let in even if this one is cancelled.
        releases = [concurrency.spawn(_release(*hold)) for hold in held.values()]
        if releases:
            await asyncio.wait(releases)

    @cached_property
    def _token(self) -> bytes:
        return secrets.token_hex(12).encode()

    @cached_property
    def _one_at_a_time(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def _take_unless_deadlocked(self, key: str) -> bool:
        if not self._held:
            await self._take(key)
            return True
        taking = asyncio.create_task(self._take(key))
        watch = asyncio.create_task(until_chosen(self._store, self._token, _PREFIX + key))
        try:
            await asyncio.wait([taking, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            gave_up = taking.cancel()
        if not gave_up:
            taking.result()
        return not gave_up

    async def _take(self, key: str) -> None:
        queue = _queues.setdefault((asyncio.get_running_loop(), self._store, key), asyncio.Lock())
        lease = Lease(self._store, _PREFIX + key, self._token, self._lease_seconds)
        await queue.acquire()
        try:
            for pause in pauses(longest=0.05):
                try:
                    await self._store.commit(lease.taking(), durable=False)
                    break
                except Conflict:
                    await asyncio.sleep(pause)
        except BaseException:
            concurrency.spawn(_release(lease, queue))  # The last commit may have landed.
            raise
        self._held[key] = lease, queue
        lease.keep()

    def _let_go(self, key: str) -> None:
        if key in self._held:
            lease, queue = self._held.pop(key)
            lease.stop()
            queue.release()


async def _release(lease: Lease, queue: asyncio.Lock) -> None:
    try:
        await lease.release()
    finally:
        queue.release()
