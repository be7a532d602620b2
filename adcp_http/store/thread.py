"""A thread for blocking calls. Unlike an executor's, it cannot keep the process from exiting."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class Thread:
    def __init__(self) -> None:
        self._jobs = SimpleQueue[_Job | None]()
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False
        threading.Thread(target=_work, args=[self._jobs], name="adcp-store", daemon=True).start()

    def run(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        result = asyncio.get_running_loop().create_future()
        self._jobs.put((result, function, arguments))
        return result


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        _run(*job)
        del job


def _run(result: asyncio.Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    try:
        value, error = function(*arguments), None
    except Exception as raised:
        value, error = None, raised
    with suppress(RuntimeError):  # The loop has closed.
        result.get_loop().call_soon_threadsafe(_settle, result, value, error)


def _settle(result: asyncio.Future[Any], value: object, error: Exception | None) -> None:
    if result.done():
        return
    if error is None:
        result.set_result(value)
    else:
        result.set_exception(error)
