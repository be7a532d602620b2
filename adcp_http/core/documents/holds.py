"""Exclusive use of documents, across workers, until a transaction ends."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from adcp_http.concurrency import pauses
from adcp_http.core.errors import AdcpError
from adcp_http.store import Check, Conflict, Operation, Put, Store, StoreUnavailable
from adcp_http.store.leases import Lock

_PREFIX, _WAITS = "hold/", "wait/"
_PATIENCE_SECONDS = 60
_FIRST_LOOK_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5


def hold_on(document: str) -> str:
    """The key that is in the store while somebody holds this document."""
    return _PREFIX + document


class Holds:
    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store = store
        self._lease_seconds = lease_seconds
        self._held: dict[str, Lock] = {}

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
        for lock in held.values():
            operations += lock.releasing()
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
        if held:
            await asyncio.wait([lock.release() for lock in held.values()])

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
        watch = asyncio.create_task(_until_chosen(self._store, self._token, _PREFIX + key))
        try:
            await asyncio.wait([taking, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            gave_up = taking.cancel()
        if not gave_up:
            taking.result()
        return not gave_up

    async def _take(self, key: str) -> None:
        lock = Lock(self._store, self._token, self._lease_seconds)
        try:
            await lock.acquire([_PREFIX + key])
        except BaseException:
            lock.release()
            raise
        self._held[key] = lock

    def _let_go(self, key: str) -> None:
        if lock := self._held.pop(key, None):
            lock.forget()


async def _until_chosen(store: Store, waiter: bytes, wanted: str) -> None:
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
