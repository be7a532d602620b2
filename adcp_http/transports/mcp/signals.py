"""Listens to a channel of the store, from first need and on whichever loop is running."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from adcp_http.concurrency import LoopLock
from adcp_http.runtime import Runtime
from adcp_http.store import Listener


class Signals:
    def __init__(self, runtime: Runtime, channel: str, listener: Listener) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop that is listening."""
        self._runtime = runtime
        self._channel = channel
        self._listener = listener
        self._stop: Callable[[], None] | None = None
        self._starting = LoopLock()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._starting.get():
            if self.loop is not loop:
                had_listened = self._stop is not None
                self.stop()
                self._stop = await self._runtime.store.listen(self._channel, self._listener)
                self.loop = loop
                if had_listened:
                    self._listener(None)

    def stop(self) -> None:
        if self._stop is not None:
            with suppress(RuntimeError):  # its loop may be closed
                self._stop()
        self.loop = self._stop = None
