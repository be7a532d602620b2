"""Keys in the store that are this worker's for as long as the worker keeps running."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from weakref import WeakValueDictionary

from adcp_http.concurrency import background_tasks, pauses
from adcp_http.store import Check, Conflict, Delete, Operation, Put, Store, StoreUnavailable

log = logging.getLogger(__name__)


class Lease:
    """Its keys are taken, renewed and given up together, so they also lapse together."""

    def __init__(self, store: Store, keys: list[str], token: bytes, seconds: float) -> None:
        self.keys = keys
        self._store = store
        self._token = token
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def taking(self) -> list[Operation]:
        return self._putting(None)

    def releasing(self) -> list[Operation]:
        """Operations that fail their commit if the lease has lapsed or passed on."""
        # The first key is always written first, so no other lapses before it.
        return [Check(self.keys[0], self._token), *map(Delete, self.keys)]

    def keep(self, regain_if: Check | None = None) -> None:
        """Renews the lease until `stop`. If it lapses, `regain_if` lets it be taken again."""
        self.stop()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._seconds / 3, self._on_timer, regain_if)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def release(self) -> None:
        """Gives the lease up now if possible. If not, it lapses."""
        self.stop()
        with suppress(Conflict, StoreUnavailable):
            await self._store.commit(self.releasing(), durable=False)

    def _putting(self, expected: bytes | None) -> list[Operation]:
        operations: list[Operation] = []
        for key in self.keys:
            operations += Check(key, expected), Put(key, self._token, self._seconds)
        return operations

    def _on_timer(self, regain_if: Check | None) -> None:
        self.keep(regain_if)
        self._renewal = asyncio.create_task(self._renew(regain_if))

    async def _renew(self, regain_if: Check | None) -> None:
        try:
            try:
                await self._store.commit(self._putting(self._token), durable=False)
            except Conflict:
                if regain_if and self._timer:
                    await self._store.commit([regain_if, *self.taking()], durable=False)
        except Conflict:
            pass  # The holder finds out when it commits.
        except StoreUnavailable as error:
            log.warning("Could not renew a lease: %s", error)


# Tasks in one worker queue here, in order, so that only the first of them polls the store.
_queues: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class Lock:
    """A lease that is waited for. One commit takes all its keys, so none is held while waiting."""

    def __init__(self, store: Store, token: bytes, seconds: float) -> None:
        self._lease: Lease | None = None
        self._store = store
        self._token = token
        self._seconds = seconds
        self._places: list[asyncio.Lock] = []

    async def acquire(self, keys: Collection[str], *, in_line: bool = True) -> None:
        """Follow it with `release`, however it ends: a commit that fails may have landed.

        The holder of another lock must not wait `in_line`, where those ahead may wait for that.
        """
        if not keys:
            return
        store, loop, keys = self._store, asyncio.get_running_loop(), sorted(keys)
        for key in keys if in_line else ():
            place = _queues.setdefault((loop, store, key), asyncio.Lock())
            await place.acquire()
            self._places.append(place)
        self._lease = lease = Lease(store, keys, self._token, self._seconds)
        taking, busy = lease.taking(), None
        for pause in pauses(longest=0.05):
            try:
                if busy is None or await store.get(busy) == [None]:
                    await store.commit(taking, durable=False)
                    break
            except Conflict as conflict:
                # Watching the busy key spares a large commit. A small one is as cheap as a read.
                busy = conflict.key if len(keys) > 1 else None
            await asyncio.sleep(pause)
        lease.keep()

    def release(self) -> asyncio.Task[None]:
        """In a task of its own, so that the next in line gets in even if this is cancelled."""
        return background_tasks.spawn(self._release())

    def releasing(self) -> list[Operation]:
        """Ends the lease in another commit, which `forget` must follow."""
        return self._lease.releasing() if self._lease else []

    def forget(self) -> None:
        """Lets the next in line in, once the lease has ended in the store."""
        lease, places, self._lease, self._places = self._lease, self._places, None, []
        if lease:
            lease.stop()
        for place in places:
            place.release()

    async def _release(self) -> None:
        try:
            if self._lease:
                await self._lease.release()
        finally:
            self.forget()
