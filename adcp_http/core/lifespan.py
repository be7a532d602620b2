"""The seller's lifespan, held open by a task of its own from the first use to the end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from typing import Any

from adcp_http.concurrency import is_running

log = logging.getLogger(__name__)

Opener = Callable[[], AbstractAsyncContextManager[Any]]


class Lifespan:
    """Task groups must be left by the task that entered them, and no request lives that long."""

    def __init__(self, opener: Opener, new_context: Callable[[], Context]) -> None:
        self._opener = opener
        self._new_context = new_context
        self._holder: _Holder | None = None

    @property
    def is_open(self) -> bool:
        return self._holder is not None and self._holder.is_open

    @property
    def state(self) -> Any:
        if self._holder is None or not self._holder.is_open:
            raise RuntimeError("There is no ctx.state before the lifespan yields, or after it ends")
        return self._holder.state

    async def enter(self) -> None:
        """Raises what the lifespan raised. The next call then tries again."""
        while True:
            holder = self._holder
            if holder and holder.is_open and holder.task.get_loop().is_running():
                return  # Perhaps in another thread, whose calls still need this very state.
            if holder is None or not is_running(holder.task):
                holder = self._holder = _Holder(self._opener, self._new_context())
            if holder.task is asyncio.current_task():
                return
            if not holder.entered.is_set():
                await holder.entered.wait()
                if holder.failure is not None:
                    raise holder.failure
                return
            await asyncio.wait([holder.task])  # It is on its way out.

    async def leave(self) -> None:
        if (holder := self._holder) and is_running(holder.task):
            holder.is_open = False
            holder.wanted_gone.set()
            if not holder.entered.is_set():
                holder.task.cancel()
            await asyncio.wait([holder.task])


class _Holder:
    """One entry into the lifespan, on one event loop."""

    def __init__(self, opener: Opener, context: Context) -> None:
        self.state: Any = None
        self.is_open = False
        self.entered, self.wanted_gone = asyncio.Event(), asyncio.Event()
        self.failure: Exception | None = None
        self.task = asyncio.create_task(self._hold(opener), name="lifespan", context=context)
        self.task.add_done_callback(self._ended)

    async def _hold(self, opener: Opener) -> None:
        async with opener() as self.state:
            self.is_open = True
            self.entered.set()
            # A loop that ends cancels us, and the code after the seller's `yield` must still run.
            with suppress(asyncio.CancelledError):
                await self.wanted_gone.wait()
            self.is_open = False

    def _ended(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if not self.entered.is_set():
            cut_short = RuntimeError("The lifespan was stopped before it yielded")
            self.failure = error if isinstance(error, Exception) else cut_short
            self.entered.set()
        elif error is not None:
            log.error("The lifespan failed after it had yielded", exc_info=error)
