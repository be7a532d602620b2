"""A key in the store that is this worker's for as long as the worker keeps running."""

import asyncio
import logging
import random
from collections.abc import Iterator
from contextlib import suppress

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

    def keep(self) -> None:
        """Renews the lease until `stop`."""
        self.stop()
        self._timer = asyncio.get_running_loop().call_later(self._seconds / 3, self._on_timer)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def release(self) -> None:
        """Gives the lease up now if possible. If not, it lapses."""
        self.stop()
        with suppress(Conflict, StoreUnavailable):
            await self._store.commit(self.releasing(), durable=False)

    def _on_timer(self) -> None:
        self.keep()
        self._renewal = asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        renewal = [Check(self.key, self._token), Put(self.key, self._token, self._seconds)]
        try:
            await self._store.commit(renewal, durable=False)
        except Conflict:
            pass  # The holder finds out when it commits.
        except StoreUnavailable as error:
            log.warning("Could not renew a lease: %s", error)


def pauses(longest: float = 0.1) -> Iterator[float]:
    """Growing, uneven waits between looks at something that another worker has."""
    pause = 0.002
    while True:
        yield pause * random.uniform(0.5, 1.5)
        pause = min(pause * 2, longest)
