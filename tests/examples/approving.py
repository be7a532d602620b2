"""The example, with a sales team that approves each order once, from inside the worker."""

import asyncio

from agent import server

AT_ONCE = 8


@server.every(seconds=0.1)
async def approve(ctx):
    """An approval that was begun is left alone: settling it is the framework's work."""
    waiting = [task for task in await server.tasks.list() if not task.begun]
    await asyncio.gather(*(server.tasks.approve(task.id) for task in waiting[:AT_ONCE]))
