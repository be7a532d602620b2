"""Runs a plain `def` handler in a thread, where it uses `ctx` without `await`."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from adcp_http.core.documents.collections import Documents
from adcp_http.core.errors import busy
from adcp_http.threads import PoolFull, ThreadPool, pool_for

if TYPE_CHECKING:
    from adcp_http.core.call import Call
    from adcp_http.core.context import Context

log = logging.getLogger(__name__)


def pool_of(call: "Call") -> ThreadPool:
    """Reads have a pool apart, so that no number of slow ones keeps a booking from running."""
    return pool_for((id(call.options), call.tool.mutating), call.options.handler_threads)


async def reserve_thread(call: "Call") -> ThreadPool:
    pool = pool_of(call)
    try:
        await pool.reserve()
    except PoolFull:
        log.warning("%s was refused: every thread is in use (MCP_HANDLER_THREADS)", call.tool.name)
        raise busy("The seller is busy") from None
    return pool


async def run_in_thread(
    function: Callable[..., Any], request: Any, ctx: "Context", count: int
) -> Any:
    """Gives the function `request` and, if it takes `count` of 2 arguments, `ctx`."""
    call = ctx._call
    reserved, call.reserved_thread = call.reserved_thread, None
    pool = reserved or await reserve_thread(call)
    return await pool.run(function, *(request, Blocking(ctx, pool))[:count])


class Blocking:
    """Stands in for an object, and runs its coroutines on the event loop until they finish."""

    def __init__(
        self,
        target: Any,
        pool: ThreadPool,
        home: tuple[asyncio.AbstractEventLoop, int] | None = None,
    ):
        self._target = target
        self._pool = pool
        self._home = home or (asyncio.get_running_loop(), threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if threading.get_ident() == self._home[1]:
            return member
        if isinstance(member, Documents):
            return Blocking(member, self._pool, self._home)
        if name == "hold":
            return lambda *args, **kwargs: self._wait(self._idly(member(*args, **kwargs)))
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

    async def _idly(self, waiting: Awaitable[Any]) -> Any:
        """A thread that waits for a document gives up its place, which the holder may need."""
        with self._pool.lending_a_place():
            return await waiting
