"""One timer for all that waits, so that a quick call pays for none."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, Protocol

from adcp_http.jobs import Jobs


class Ticking(Protocol):
    def tick(self, seconds: float) -> None:
        """Called every `seconds`; the first time, sooner."""


class Pulse:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._members: set[Ticking] = set()
        self._beating_on: asyncio.AbstractEventLoop | None = None
        self._chores = Jobs()

    def add(self, member: Ticking) -> None:
        self._members.add(member)
        if (loop := asyncio.get_running_loop()) is not self._beating_on:
            self._beating_on = loop
            loop.call_later(self._seconds, self._beat, loop, context=Context())

    def remove(self, member: Ticking) -> None:
        self._members.discard(member)

    def spawn(self, chore: Coroutine[Any, Any, Any]) -> None:
        """Runs what a tick cannot await."""
        self._chores.spawn(chore)

    async def close(self) -> None:
        self._members.clear()
        await self._chores.finish()

    def _beat(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self._beating_on:
            return
        if not self._members:
            self._members.clear()  # gives back the table of a set that was once large
            self._beating_on = None
            return
        loop.call_later(self._seconds, self._beat, loop)
        for member in list(self._members):
            member.tick(self._seconds)
