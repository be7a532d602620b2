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
    def __init__(self, store: Store, key: str, token: bytes, seconds: float) -> None:
        self.key = key
        self._store = store
        self._token = token
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def taking(self) -> list[Operation]:
        return [Check(self.key, None), Put(self.key, self._token, self._seconds)]

    def releasing(self) -> list[Operation]:
        """Operations that fail their commit if the lease has lapsed or passed on."""
        return [Check(self.key, self._token), Delete(self.key)]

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

    def _on_timer(self, regain_if: Check | None) -> None:
        self.keep(regain_if)
        self._renewal = asyncio.create_task(self._renew(regain_if))

    async def _renew(self, regain_if: Check | None) -> None:
        renewed = Put(self.key, self._token, self._seconds)
        try:
            try:
                await self._store.commit([Check(self.key, self._token), renewed], durable=False)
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
    """Leases that are waited for. All are taken in one commit, so none is held while waiting."""

    def __init__(self, store: Store, token: bytes, seconds: float) -> None:
        self.leases: list[Lease] = []
        self._store = store
        self._token = token
        self._seconds = seconds
        self._places: list[asyncio.Lock] = []

    async def acquire(self, keys: Collection[str]) -> None:
        """Follow it with `release`, however it ends: a commit that fails may have landed."""
        store, loop, keys = self._store, asyncio.get_running_loop(), sorted(keys)
        for key in keys:
            place = _queues.setdefault((loop, store, key), asyncio.Lock())
            await place.acquire()
            self._places.append(place)
        self.leases = [Lease(store, key, self._token, self._seconds) for key in keys]
        taking = [operation for lease in self.leases for operation in lease.taking()]
        busy = None
        for pause in pauses(longest=0.05) if taking else ():
            try:
                if busy is None or await store.get(busy) == [None]:
                    await store.commit(taking, durable=False)
                    break
            except Conflict as conflict:
                # Watching the busy key spares a large commit. A small one is as cheap as a read.
                busy = conflict.key if len(keys) > 1 else None
            await asyncio.sleep(pause)
        for lease in self.leases:
            lease.keep()

    def release(self) -> asyncio.Task[None]:
        """In a task of its own, so that the next in line gets in even if this is cancelled."""
        return background_tasks.spawn(self._release())

    def releasing(self) -> list[Operation]:
        """Ends the leases in another commit, which `forget` must follow."""
        return [operation for lease in self.leases for operation in lease.releasing()]

    def forget(self) -> None:
        """Lets the next in line in, once the leases have ended in the store."""
        leases, places, self.leases, self._places = self.leases, self._places, [], []
        for lease in leases:
            lease.stop()
        for place in places:
            place.release()

    async def _release(self) -> None:
        try:
            if len(self.leases) > 1:
                # Only if one has lapsed does each need a commit of its own.
                with suppress(Conflict):
                    await self._store.commit(self.releasing(), durable=False)
                    return
            await asyncio.gather(*(lease.release() for lease in self.leases))
        except StoreUnavailable:
            pass  # They lapse.
        finally:
            self.forget()
