"""Outcomes that only this worker knows, kept until a store that is away comes back."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context

from adcp_http.core import background
from adcp_http.store import Conflict, StoreUnavailable

log = logging.getLogger(__name__)

Record = Callable[[], Awaitable[object]]
"""Safe to repeat: its commit checks the claim, which a commit that landed has changed."""

_MOST = 10_000
_PAUSE_SECONDS = 0.5


class Backlog:
    def __init__(self) -> None:
        self._records = deque[Record]()
        self._due_on: asyncio.AbstractEventLoop | None = None

    def add(self, record: Record) -> None:
        # The first are those that were running when the store went, and so matter most.
        if len(self._records) < _MOST:
            self._records.append(record)
        if self._due_on is not asyncio.get_running_loop():
            self._try_later()

    def _try_later(self) -> None:
        self._due_on = loop = asyncio.get_running_loop()
        loop.call_later(_PAUSE_SECONDS, lambda: background.spawn(self._try()), context=Context())

    async def _try(self) -> None:
        while self._records:
            try:
                await self._records[0]()
            except StoreUnavailable:
                self._records.rotate(-1)
                self._try_later()
                return
            except Conflict:
                pass  # It had landed, or someone has settled the call.
            except Exception:
                log.exception("Could not record the outcome of a call")
            self._records.popleft()
        self._due_on = None
