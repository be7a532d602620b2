"""Lets a plain `def` handler, which runs in a thread, use `ctx` without `await`."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

import anyio.to_thread

from adcp_http.core.data.documents import Documents


class Blocking:
    """Stands in for an object, and runs its coroutines on the event loop until they finish."""

    def __init__(self, target: Any, home: tuple[asyncio.AbstractEventLoop, int] | None = None):
        self._target = target
        self._home = home or (asyncio.get_running_loop(), threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if threading.get_ident() == self._home[1]:
            return member
        if isinstance(member, Documents):
            return Blocking(member, self._home)
        if name == "hold":
            return lambda *args, **kwargs: self._wait(_outside_the_pool(member(*args, **kwargs)))
        if inspect.isasyncgenfunction(member):
            return lambda *args, **kwargs: self._iterate(member(*args, **kwargs))
        if inspect.iscoroutinefunction(member) or isinstance(self._target, Documents):
            return lambda *args, **kwargs: self._wait(member(*args, **kwargs))
        return member

    def _wait(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._home[0]).result()

    def _iterate(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()

        async def following() -> Any:
            return await anext(items, end)

        while (item := self._wait(following())) is not end:
            yield item


async def _outside_the_pool(waiting: Awaitable[Any]) -> Any:
    """A thread that waits for a document gives up its place, which the holder may need."""
    pool = anyio.to_thread.current_default_thread_limiter()
    pool.total_tokens += 1
    try:
        return await waiting
    finally:
        pool.total_tokens -= 1
