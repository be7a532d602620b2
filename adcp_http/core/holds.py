"""Exclusive use of documents, across workers, until a transaction ends."""

import asyncio
import secrets
from collections.abc import Iterable
from weakref import WeakValueDictionary

from adcp_http.core.errors import AdcpError
from adcp_http.core.leases import Lease, pauses
from adcp_http.store import Check, Conflict, Operation, Store

_PREFIX = "hold/"
_PATIENCE_SECONDS = 60

# Calls in one worker queue here, in order, so that only the first of them polls the store.
_queues: WeakValueDictionary[tuple[Store, str], asyncio.Lock] = WeakValueDictionary()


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

    async def take(self, keys: Iterable[str]) -> None:
        """Waits for each document in turn. One order everywhere rules out deadlock."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                for key in sorted(set(keys) - self._held.keys()):
                    await self._take(key)
        except TimeoutError:
            message = "What this request needs is busy. Try again shortly"
            raise AdcpError("SERVICE_UNAVAILABLE", message, retry_after=5) from None

    async def _take(self, key: str) -> None:
        queue = _queues.setdefault((self._store, key), asyncio.Lock())
        await queue.acquire()
        lease = Lease(self._store, _PREFIX + key, secrets.token_bytes(16), self._lease_seconds)
        self._held[key] = lease, queue
        for pause in pauses(longest=0.05):
            try:
                await self._store.commit(lease.taking(), durable=False)
            except Conflict:
                await asyncio.sleep(pause)
            else:
                break
        lease.keep()

    def operations(self, written: Iterable[str]) -> list[Operation]:
        """Ends our holds in a commit, and keeps that commit off what others hold."""
        operations: list[Operation] = [Check(_PREFIX + k, None) for k in written if k not in self]
        for lease, _ in self._held.values():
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
        try:
            await asyncio.gather(*(lease.release() for lease, _ in self._held.values()))
        finally:
            self.ended()

    def _let_go(self, key: str) -> None:
        if key in self._held:
            lease, queue = self._held.pop(key)
            lease.stop()
            queue.release()
