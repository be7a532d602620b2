"""Keeps one caller from filling the store with keys, from however many addresses."""

import time
from collections import Counter

from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError


class NewKeyLimit:
    def __init__(self, per_minute: int | None) -> None:
        self._per_minute = per_minute
        self._taken: Counter[tuple[object, ...]] = Counter()
        self._window_end = 0.0

    def take(self, call: Call) -> bool:
        if not self._per_minute:
            return True
        if (now := time.monotonic()) >= self._window_end:
            self._taken.clear()
            self._window_end = now + 60
        if self._taken[budget := _budget(call)] >= self._per_minute:
            return False
        self._taken[budget] += 1
        return True

    def give_back(self, call: Call) -> None:
        if self._taken[budget := _budget(call)]:
            self._taken[budget] -= 1

    def error(self) -> AdcpError:
        wait = max(self._window_end - time.monotonic(), 1)
        return AdcpError("RATE_LIMITED", "Too many new idempotency keys", retry_after=wait)


def _budget(call: Call) -> tuple[object, ...]:
    # Reads count apart, so that a buyer who polls with keys can still book.
    return call.principal, call.account_id, call.tool.mutating
