"""Adds a worker's request counts to everyone's in the store, a batch at a time."""

import asyncio
import logging
from time import monotonic, time

from adcp_http.edge.windows import Window
from adcp_http.jobs import Jobs, is_running
from adcp_http.store import Add, Check, Conflict, Put, Store, key_of

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 1.0
"""How long a request waits for the store before the worker limits alone."""
GIVE_UP_SECONDS = 5.0
RETRY_SECONDS = 1.0


class SharedCounts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reports = Jobs()
        self._alone = False
        self._retry_at = 0.0

    async def report(self, client: str, window: Window) -> bool:
        """Brings `window` up to date. False if the store is out, and the worker is on its own."""
        if self._alone:
            if monotonic() >= self._retry_at and not is_running(window.report):
                self._retry_at = monotonic() + RETRY_SECONDS
                self._start(client, window)
            return False
        task = window.report if is_running(window.report) else self._start(client, window)
        done, _ = await asyncio.wait([task], timeout=PATIENCE_SECONDS)
        if not done:
            self._go_alone("no answer")
        return not self._alone

    async def close(self) -> None:
        self._reports.cancel()
        await self._reports.finish()

    def _start(self, client: str, window: Window) -> asyncio.Task[None]:
        window.report = self._reports.spawn(self._try_to_add(client, window))
        return window.report

    async def _try_to_add(self, client: str, window: Window) -> None:
        try:
            async with asyncio.timeout(GIVE_UP_SECONDS):
                await self._add(client, window)
        except Exception as error:
            self._go_alone(type(error).__name__)
        else:
            if self._alone:
                log.info("The store answers again: workers share the rate limit")
            self._alone = False
        finally:
            window.report = None

    async def _add(self, client: str, window: Window) -> None:
        if not window.agreed:
            await self._agree_on_end(key_of("rate", client), window)
        amount = window.unreported
        counter = Add(key_of("rate", client, repr(window.ends)), amount, _time_left(window) + 1)
        try:
            (total,) = await self._store.commit([counter], durable=False)
        finally:
            # A commit that fails may have landed, and no request may count twice.
            window.unreported -= amount
        window.count = max(window.count, total + window.unreported)

    async def _agree_on_end(self, key: str, window: Window) -> None:
        """The first worker to report a client decides when its window ends."""
        proposal = Put(key, repr(window.ends).encode(), _time_left(window))
        try:
            await self._store.commit([Check(key, None), proposal], durable=False)
        except Conflict:
            (ends,) = await self._store.get(key)
            if ends is not None and float(ends) > time():
                window.ends = float(ends)
        window.agreed = True

    def _go_alone(self, cause: str) -> None:
        if not self._alone:
            log.warning("The store failed (%s): this worker counts the rate limit alone", cause)
        self._alone = True
        self._retry_at = monotonic() + RETRY_SECONDS


def _time_left(window: Window) -> float:
    return max(window.ends - time(), 0.001)
