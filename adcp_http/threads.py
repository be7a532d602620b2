"""A bounded pool of threads for the user's plain functions, which cannot be stopped once begun."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio.to_thread

Result = TypeVar("Result")

STALLED_SECONDS = 2.0
"""A full pool in which no function has begun or ended for this long refuses those who wait."""
LONGEST_WAIT_SECONDS = 10.0

_pools: WeakValueDictionary[Hashable, "ThreadPool"] = WeakValueDictionary()


class PoolFull(Exception):
    pass


def pool_for(owner: Hashable, size: int) -> "ThreadPool":
    """The owner's pool on this event loop. An idle pool has nothing to remember, so it goes."""
    key = asyncio.get_running_loop(), owner
    return _pools.get(key) or _pools.setdefault(key, ThreadPool(size))


class ThreadPool:
    def __init__(self, size: int) -> None:
        self._free = size
        self._lines: dict[str, deque[asyncio.Future[None]]] = {}
        self._moved_at = 0.0
        # anyio supplies the threads. Its own limit cannot be reserved ahead.
        self._no_limit = anyio.CapacityLimiter(math.inf)

    @property
    def is_full(self) -> bool:
        return self._free <= 0

    async def reserve(self, caller: str = "") -> None:
        """Waits for a place, to be followed by one `run` or `give_back`.

        Each caller has a line, and the lines take turns, so a crowd of calls delays only its own.
        """
        if not self.is_full:
            self._free -= 1
            self._moved_at = time.monotonic()
            return
        place = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(caller, deque())
        line.append(place)
        give_up_at = time.monotonic() + LONGEST_WAIT_SECONDS
        try:
            while not place.done():
                left = min(give_up_at, self._moved_at + STALLED_SECONDS) - time.monotonic()
                if left <= 0:
                    raise PoolFull
                await asyncio.wait([place], timeout=left)
        except BaseException:
            if place.done():
                self.give_back()
            else:
                line.remove(place)
                if not line:
                    del self._lines[caller]
            raise

    def give_back(self) -> None:
        self._free += 1
        self._moved_at = time.monotonic()
        if self._lines and not self.is_full:
            self._free -= 1
            line = self._lines.pop(caller := next(iter(self._lines)))
            line.popleft().set_result(None)
            if line:
                self._lines[caller] = line

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Uses a reserved place until the function returns, even if this is cancelled first."""
        loop, duty_to_give_back = asyncio.get_running_loop(), threading.Lock()

        def work() -> Result:
            if not duty_to_give_back.acquire(blocking=False):
                raise asyncio.CancelledError
            try:
                return function(*arguments)
            finally:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self.give_back)

        try:
            return await anyio.to_thread.run_sync(
                work, abandon_on_cancel=True, limiter=self._no_limit
            )
        finally:
            if duty_to_give_back.acquire(blocking=False):
                self.give_back()

    @contextmanager
    def lending_a_place(self) -> Iterator[None]:
        """For a thread that only waits, perhaps for someone who needs a place."""
        self.give_back()
        try:
            yield
        finally:
            self._free -= 1
