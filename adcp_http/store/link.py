"""A connection that is opened on need and dropped after any failure."""

import asyncio
import logging
from contextlib import suppress

from adcp_http.store.backend import TIMEOUT, Backend, Connection, StoreRefused
from adcp_http.store.base import StoreUnavailable

log = logging.getLogger(__name__)


class Link:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._connection: Connection | None = None
        self._trouble: str | None = None

    async def connected(self) -> Connection:
        if self._connection is not None and await self._connection.is_lost():
            await self.drop()
        if self._connection is None:
            self._connection = self._backend.connection()
            await self._connection.prepare()
        return self._connection

    async def drop(self, patience: float = TIMEOUT) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                async with asyncio.timeout(patience):
                    await connection.close()

    def failed(self, error: Exception) -> StoreUnavailable:
        """Words a driver's error, and logs it unless it is the same as the last."""
        kind = StoreRefused if isinstance(error, StoreRefused) else StoreUnavailable
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
        # Later lines of a server's error may quote stored data.
        cause = cause.partition("\n")[0] or type(error).__name__
        trouble = f"Cannot use the store {self._backend.name}: {cause}"
        if trouble != self._trouble:
            self._trouble = trouble
            log.error("%s", trouble)
        return kind(trouble)

    def worked(self) -> None:
        if self._trouble is not None:
            self._trouble = None
            log.info("The store %s works again", self._backend.name)
