"""A connection that is opened on need and dropped after any failure."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from adcp_http.store.backends.base import TIMEOUT, Backend, Connection, StoreRefused
from adcp_http.store.base import StoreUnavailable

log = logging.getLogger(__name__)


TRUST_SECONDS = 1.0
"""A connection that was last tested longer ago is tested before use. A commit cannot be sent again,
so it must not be what finds that a firewall forgot the connection; and reads would never find that
their server is now a replica."""
TEST_SECONDS = 1.5
DROP_SECONDS = 0.1


def reworded(error: Exception, store_name: str) -> StoreUnavailable:
    kind = StoreRefused if isinstance(error, StoreRefused) else StoreUnavailable
    cause = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
    # Later lines of a server's error may quote stored data.
    cause = cause.partition("\n")[0] or type(error).__name__
    return kind(f"Cannot use the store {store_name}: {cause}")


class Primary:
    """The server that the newest connection reached. After a fail-over, the others follow it."""

    def __init__(self) -> None:
        self.server = ""
        self.on_change: Callable[[], None] = lambda: None


class Reconnector:
    def __init__(self, backend: Backend, primary: Primary) -> None:
        self._backend = backend
        self._primary = primary
        self._tested = 0.0
        self._connection: Connection | None = None
        self._trouble: str | None = None

    async def connected(self) -> Connection:
        if self._connection is not None and not await self._is_usable(self._connection):
            await self.drop(DROP_SECONDS)
        if self._connection is None:
            self._connection = self._backend.connection()
            await self._connection.prepare()
            self._tested = time.monotonic()
            if self._connection.server != self._primary.server:
                self._primary.server = self._connection.server
                self._primary.on_change()
        return self._connection

    async def _is_usable(self, connection: Connection) -> bool:
        if connection.server != self._primary.server or await connection.is_lost():
            return False
        if (now := time.monotonic()) - self._tested < TRUST_SECONDS:
            return True
        self._tested = now
        with suppress(Exception):
            async with asyncio.timeout(TEST_SECONDS):
                return await connection.reaches_primary()
        return False

    async def drop(self, patience: float = TIMEOUT) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                async with asyncio.timeout(patience):
                    await connection.close()

    def failed(self, error: Exception) -> StoreUnavailable:
        """Words a driver's error, and logs it unless it is the same as the last."""
        trouble = reworded(error, self._backend.name)
        if str(trouble) != self._trouble:
            self._trouble = str(trouble)
            log.error("%s", trouble)
        return trouble

    def worked(self) -> None:
        if self._trouble is not None:
            self._trouble = None
            log.info("The store %s works again", self._backend.name)
