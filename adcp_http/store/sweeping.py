"""Decides when a group of commits also removes expired keys."""

import time

BATCH = 500
PAUSE = 1.0
BACKLOG_PAUSE = 0.025
IDLE_PAUSE = 10.0


class Sweeper:
    """Sweeps ride on commits, so they need no lifespan, and are small, so they delay none."""

    def __init__(self) -> None:
        self._due = 0.0
        self.behind = False

    def hurry(self) -> None:
        self._due = 0.0

    def take(self) -> int:
        """How many keys the next round trip may remove."""
        now = time.monotonic()
        if now < self._due:
            return 0
        self._due, self.behind = now + PAUSE, False
        return BATCH

    def report(self, swept: int) -> None:
        if swept >= BATCH:
            self._due, self.behind = time.monotonic() + BACKLOG_PAUSE, True
