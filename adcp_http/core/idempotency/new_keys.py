"""Keeps one caller from filling the store with keys, from however many addresses."""

import math
import time
from collections import defaultdict

from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.options import CoreOptions


class NewKeyLimit:
    """An allowance for each account, within one for the caller, who can make accounts up."""

    def __init__(self, options: CoreOptions) -> None:
        per_account, per_caller = (
            options.new_keys_per_minute,
            options.new_keys_per_caller_per_minute,
        )
        self._per_account = per_account or math.inf
        self._per_caller = 2 * self._per_account if per_caller is None else per_caller or math.inf
        # Reads count apart, so that a buyer who polls with keys can still book.
        self._taken: dict[tuple[str, bool], _Taken] = defaultdict(_Taken)
        self._window_end = 0.0

    def take(self, call: Call) -> bool:
        if (now := time.monotonic()) >= self._window_end:
            self._taken.clear()
            self._window_end = now + 60
        taken = self._taken[call.principal, call.tool.mutating]
        for_account = taken.by_account.get(call.account_id, 0)
        if taken.total >= self._per_caller or for_account >= self._per_account:
            return False
        taken.total += 1
        taken.by_account[call.account_id] = for_account + 1
        return True

    def give_back(self, call: Call) -> None:
        taken = self._taken[call.principal, call.tool.mutating]
        if taken.by_account.get(call.account_id):
            taken.total -= 1
            taken.by_account[call.account_id] -= 1

    def error(self) -> AdcpError:
        wait = max(self._window_end - time.monotonic(), 1)
        return AdcpError("RATE_LIMITED", "Too many new idempotency keys", retry_after=wait)


class _Taken:
    def __init__(self) -> None:
        self.total = 0
        self.by_account: dict[str | None, int] = {}
