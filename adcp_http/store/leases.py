"""A key in the store that is this worker's for as long as the worker keeps running."""

import asyncio
import logging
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
