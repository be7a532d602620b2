"""Keeps the tasks that nobody awaits: an event loop holds them only weakly."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeGuard, TypeVar

Result = TypeVar("Result")


def is_running(task: asyncio.Task[Any] | None) -> TypeGuard[asyncio.Task[Any]]:
    """False too for a task that an earlier event loop left behind."""
    return task is not None and not task.done() and task.get_loop() is asyncio.get_running_loop()


class Jobs:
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
