"""Work that must finish even if whoever asked for it has gone."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def finish() -> None:
    """Waits for all such work on this loop."""
    loop, caller = asyncio.get_running_loop(), asyncio.current_task()
    while tasks := [t for t in list(_running) if t.get_loop() is loop and t is not caller]:
        await asyncio.wait(tasks)
        _running.difference_update(tasks)
