"""Learns that the server is stopping, and bounds how long the requests in flight may take.

uvicorn ends the lifespan only once every connection has closed, which an open stream never does
by itself. So we listen for the same signals, and pass them on.
"""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from types import FrameType
from typing import Any

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]

RELEASE_SECONDS = 2
"""How long closing may take once the grace period is over."""


class Shutdown:
    """Belongs to the event loop that it is made on."""

    def __init__(
        self, seconds: float, drain: Callable[[], None], tidy: Callable[[], Work | None]
    ) -> None:
        """`tidy` gives what must still be done before the server may learn of the signal."""
        self.loop = asyncio.get_running_loop()
        self.requests: set[asyncio.Task[Any] | None] = set()
        self.begun = self.overdue = self._signalled = False
        self.heard = False
        """Set by the signal itself. A request may end between that and `begun`."""
        self.owns_server = False
        """False inside another app, whose own requests are not ours to cut short."""
        self._seconds = seconds
        self._drain = drain
        self._tidy = tidy
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._theirs: dict[int, Callable[[int, FrameType | None], Any]] = {}

    @property
    def seconds_left(self) -> float:
        return self._deadline - self.loop.time() if self.begun else self._seconds

    def listen(self) -> None:
        """Only where a server handles SIGTERM: otherwise the signal ends the process at once."""
        if _on_main_thread() and callable(signal.getsignal(signal.SIGTERM)):
            for number in signal.SIGTERM, signal.SIGINT:
                if callable(theirs := signal.getsignal(number)):
                    self._theirs[number] = theirs
                    signal.signal(number, self._on_signal)

    def stop_listening(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for number, theirs in self._theirs.items():
            if _on_main_thread() and signal.getsignal(number) == self._on_signal:
                signal.signal(number, theirs)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.heard = True
        pass_on = partial(self._theirs[number], number, frame)
        if not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self._begin, context=Context())
            if not self._signalled and (work := self._tidy()):
                self._signalled = True
                tidying = asyncio.run_coroutine_threadsafe(work, self.loop)
                tidying.add_done_callback(lambda _: pass_on())
                return
        pass_on()

    def _begin(self) -> None:
        if not self.begun:
            self.begun = True
            self._deadline = self.loop.time() + self._seconds
            self._timer = self.loop.call_at(self._deadline, self._cut_requests)
            self._drain()

    def _cut_requests(self) -> None:
        self.overdue = True
        if requests := [task for task in self.requests if task is not None]:
            log.warning("Cutting %d requests short (MCP_SHUTDOWN_GRACE_SECONDS)", len(requests))
        for task in requests:
            task.cancel()
        if self.owns_server and (interrupt := self._theirs.get(signal.SIGINT)):
            # An unread reply would hold uvicorn open for ever. A second signal ends that.
            self._timer = self.loop.call_later(RELEASE_SECONDS + 1, interrupt, signal.SIGINT, None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
