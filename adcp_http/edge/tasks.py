"""Lets many requests wait for one piece of work."""

import asyncio
from typing import Any, TypeGuard


def is_running(task: asyncio.Task[Any] | None) -> TypeGuard[asyncio.Task[Any]]:
    """False too for a task that an earlier event loop left behind."""
    return task is not None and not task.done() and task.get_loop() is asyncio.get_running_loop()
