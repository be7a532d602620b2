"""Sends groups over one connection. Whatever arrives during a round trip shares the next."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextvars import Context
from typing import Any, Generic, TypeVar

from adcp_http.store.backend import TIMEOUT, ReadOnly
from adcp_http.store.base import StoreUnavailable
from adcp_http.store.groups import Group
from adcp_http.store.link import DROP_SECONDS, Link

G = TypeVar("G", bound=Group)

ABANDONED_SECONDS = 0.5
GRACE = 1.0
PATIENCE = 1.0
"""Requests that have waited this long behind a failure share it, instead of trying afresh."""


class Lane(Generic[G]):
    def __init__(self, link: Link, loop: asyncio.AbstractEventLoop) -> None:
        self._link = link
        self._loop = loop
        self._waiting: deque[G] = deque()
        self._sending: G | None = None
        self._sender: asyncio.Task[None] | None = None

    def open_group(self) -> G | None:
        """The group that a new request may still join."""
        return self._waiting[-1] if self._waiting and not self._waiting[-1].full else None

    def answer(self, group: G) -> asyncio.Future[Any]:
        """The future of the request that was just added to `group`."""
        if not group.answers:
            self._waiting.append(group)
        answer = self._loop.create_future()
        group.answers.append(answer)
        if self._sender is None:
            self._start()
        return answer

    async def close(self) -> None:
        """Lets what was asked for finish first. What was abandoned gets only a short while."""
        while (sender := self._sender) is not None:
            await asyncio.wait([sender], timeout=ABANDONED_SECONDS)
            groups = filter(None, [self._sending, *self._waiting])
            if not sender.done() and all(group.abandoned for group in groups):
                self._waiting.clear()
                sender.cancel()
                await asyncio.wait([sender])
        await self._link.drop()

    def _start(self) -> None:
        self._sender = self._loop.create_task(self._send_all(), context=Context())
        self._sender.add_done_callback(self._finished)

    def _finished(self, _: object) -> None:
        self._sender = self._sending = None
        if self._waiting:
            self._start()

    async def _send_all(self) -> None:
        while self._waiting:
            group = self._sending = self._waiting.popleft()
            try:
                results = await self._send(group)
            except asyncio.CancelledError:
                group.fail(StoreUnavailable("The event loop is shutting down"))
                await self._link.drop(TIMEOUT / 4)
                raise
            except Exception as error:
                self._fail(group, self._link.failed(error))
                await self._link.drop(DROP_SECONDS)
            else:
                self._link.worked()
                group.settle(results)

    async def _send(self, group: G) -> Sequence[object]:
        """What is known to have changed nothing gets a second try, on a new connection."""
        async with asyncio.timeout(None) as limit:
            alarm = self._loop.call_later(group.timeout - GRACE, self._last_call, limit)
            try:
                connection = await self._link.connected()
                try:
                    return await group.send(connection)
                except ReadOnly:
                    pass
                except Exception:
                    if not (group.only_reads and await connection.is_lost()):
                        raise
                await self._link.drop(DROP_SECONDS)
                return await group.send(await self._link.connected())
            finally:
                alarm.cancel()

    def _last_call(self, limit: asyncio.Timeout) -> None:
        """If it was this process that stalled, the answer is already there to be read."""
        limit.reschedule(self._loop.time() + GRACE)

    def _fail(self, group: G, error: StoreUnavailable) -> None:
        group.fail(error)
        while self._waiting and time.monotonic() - self._waiting[0].since > PATIENCE:
            self._waiting.popleft().fail(error)
