"""Tasks that nobody awaits, work that many await, a timer that all waiting shares, and back-off."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any, Generic, Protocol, TypeGuard, TypeVar

Result = TypeVar("Result")


def is_running(task: asyncio.Task[Any] | None) -> TypeGuard[asyncio.Task[Any]]:
    """False too for a task that an earlier event loop left behind."""
    return task is not None and not task.done() and task.get_loop() is asyncio.get_running_loop()


class TaskSet:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def running(self) -> list[asyncio.Task[Any]]:
        """Those on this loop, apart from the one that asks."""
        asking = asyncio.current_task()
        return [task for task in list(self._tasks) if is_running(task) and task is not asking]

    def cancel(self) -> None:
        for task in self.running():
            task.cancel()

    async def finish(self) -> None:
        """Waits for them, and for any that they start."""
        while running := self.running():
            await asyncio.wait(running)


background_tasks = TaskSet()
"""The process's work that outlives its request. Shutdown waits for it before closing the store."""


class SingleFlight(Generic[Result]):
    """Work that runs once at a time, however many ask for it, such as a fetch of keys."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        self._work = work
        self._task: asyncio.Task[Result] | None = None

    @property
    def running(self) -> bool:
        return is_running(self._task)

    async def run(self) -> Result:
        """Joins the run that is under way, or starts one. It outlasts a caller that gives up."""
        if not is_running(self._task):
            self._task = asyncio.create_task(self._work())
        return await asyncio.shield(self._task)

    def cancel(self) -> None:
        if is_running(self._task):
            self._task.cancel()


class LoopLock:
    """A lock for an object that outlives its event loop, to which an `asyncio.Lock` is bound."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.Lock:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._lock = loop, asyncio.Lock()
        return self._lock


class Ticking(Protocol):
    def tick(self, seconds: float) -> None:
        """Called every `seconds`; the first time, sooner."""


class Ticker:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._members: set[Ticking] = set()
        self._beating_on: asyncio.AbstractEventLoop | None = None
        self._chores = TaskSet()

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


def pauses(first: float = 0.002, longest: float = 0.1) -> Iterator[float]:
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1.5)
        pause = min(pause * 2, longest)
