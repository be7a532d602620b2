"""A worker's own request counts: a `limits` storage that is bounded and has no timer thread."""

import asyncio
import heapq
from dataclasses import dataclass
from time import time

from limits.storage import Storage

SCHEME = "adcp-http-windows"


@dataclass(slots=True)
class Window:
    """One client's fixed window, which opens with its first request."""

    ends: float
    count: int = 0
    unreported: int = 0
    """The part of `count` that other workers have not been told of."""
    agreed: bool = False
    """Whether `ends` is the time that all workers use."""
    report: asyncio.Task[None] | None = None


class Windows(Storage):
    STORAGE_SCHEME = [SCHEME]  # noqa: RUF012

    def __init__(self, uri: str, *, seconds: str, capacity: str) -> None:
        super().__init__(uri)
        self._seconds = float(seconds)
        self._capacity = int(capacity)
        self._windows: dict[str, Window] = {}

    def current(self, key: str, now: float) -> Window:
        window = self._windows.get(key)
        if window is None or window.ends <= now:
            if window is None and len(self._windows) >= self._capacity:
                self._keep_busiest_half(now)
            window = self._windows[key] = Window(now + self._seconds)
        return window

    def _keep_busiest_half(self, now: float) -> None:
        """A flood of new addresses pushes out its own kind, not a client at its limit."""
        running = [entry for entry in self._windows.items() if entry[1].ends > now]
        self._windows = dict(heapq.nlargest(self._capacity // 2, running, lambda e: e[1].count))

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        """Counts in the window that `current` gave: `expiry`, in whole seconds, is too coarse."""
        window = self._windows[key]
        window.count += amount
        return window.count

    def get(self, key: str) -> int:
        return self.current(key, time()).count

    def get_expiry(self, key: str) -> float:
        return self.current(key, time()).ends

    def clear(self, key: str) -> None:
        self._windows.pop(key, None)

    def reset(self) -> None:
        self._windows.clear()

    def check(self) -> bool:
        return True

    @property
    def base_exceptions(self) -> tuple[type[Exception], ...]:
        return ()
