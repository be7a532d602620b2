"""A handler's time limit, which sets no timer unless the handler turns out to be slow."""

import asyncio
from functools import lru_cache

from adcp_http.concurrency import Ticker


@lru_cache(maxsize=4)
def _ticker(loop: asyncio.AbstractEventLoop, limit: float) -> Ticker:
    return Ticker(min(limit / 2, 1))


class Deadline:
    """`with Deadline(seconds):` is `asyncio.timeout`, at a third of the cost to a quick block."""

    __slots__ = ("_cancels", "_ends", "_expired", "_task", "_ticker", "_timer")

    def __init__(self, seconds: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        loop = task.get_loop()
        self._task, self._cancels = task, task.cancelling()
        self._ends, self._ticker = loop.time() + seconds, _ticker(loop, seconds)
        self._timer: asyncio.TimerHandle | None = None
        self._expired = False

    def __enter__(self) -> None:
        self._ticker.add(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer is None:
            self._ticker.remove(self)
            return
        self._timer.cancel()
        cancelled_by_us_alone = self._expired and self._task.uncancel() <= self._cancels
        if cancelled_by_us_alone and kind is asyncio.CancelledError:
            raise TimeoutError

    def tick(self, seconds: float) -> None:
        self._ticker.remove(self)
        self._timer = self._task.get_loop().call_at(self._ends, self._expire)

    def _expire(self) -> None:
        self._expired = True
        self._task.cancel()
