"""Keeps one caller from filling the store with keys: their rate, and the bytes that they hold."""

import hashlib
import logging
import math
import time
from collections import defaultdict

from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.options import CoreOptions
from adcp_http.store import Add, Check, Operation, Store

log = logging.getLogger(__name__)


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


# Caps the bytes of replies and unknown outcomes that one caller has in the store.
#
# For the digest of the caller:
#
#     usage/…/unknown   its unknown outcomes, until each is settled
#     usage/…/START     its replies that still exist in the period that begins at that second
#
# A reply is added to every period until it expires, so nothing is ever subtracted for it. Additions
# and checks ride on commits that a call makes anyway, and only on a few of those.


USAGE = "usage/"
RECORD_OVERHEAD = 256
"""Roughly what a key's names, digests and marker take beside its reply."""

_PERIODS_PER_TTL = 8
_TRUSTED_SECONDS = 1
_UNREPORTED_SHARE = 1000
_MOST_CALLERS = 10_000


def counting_unknown(principal: str, size: int) -> Add:
    return Add(_prefix(principal) + "unknown", size)


class Usage:
    """One caller's use of the store, as far as this worker knows."""

    def __init__(self, principal: str, options: CoreOptions) -> None:
        self._principal = principal
        self._prefix = _prefix(principal)
        self._limit = options.max_stored_per_caller
        self._period = options.replay_ttl_seconds // _PERIODS_PER_TTL
        self._counts: dict[str, int] = {}
        self._total = 0
        self._unreported = 0
        self._trusted_until = self._warn_at = 0.0

    def is_full(self, call: Call) -> bool:
        # Reads stop at half, so that a buyer who polls with keys can still book.
        return 0 < self._limit <= self._total * (1 if call.tool.mutating else 2)

    def checks(self) -> list[Operation]:
        """Checks that fail a commit if the counts are not as last seen. Usually there are none."""
        if time.monotonic() < self._trusted_until or not self._limit:
            return []
        seen = ((key, self._counts.get(key)) for key in self._keys())
        return [Check(key, None if count is None else b"%d" % count) for key, count in seen]

    def checks_passed(self) -> None:
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS

    async def refresh(self, store: Store) -> None:
        keys = self._keys()
        stored = zip(keys, await store.get(*keys), strict=True)
        self._counts = {key: int(count) for key, count in stored if count is not None}
        self._total = sum(self._counts.values())

    def adding_reply(self, size: int, ttl: int) -> list[Operation]:
        self._unreported += size + RECORD_OVERHEAD
        if not 0 < self._limit <= self._unreported * _UNREPORTED_SHARE:
            return []
        size, self._unreported = self._unreported, 0
        now, period = int(time.time()), self._period
        starts = range(now - now % period, now + ttl + 1, period)
        additions = [Add(f"{self._prefix}{at}", size, at + period - now) for at in starts]
        self._expect(additions[0])
        return [*additions]

    def adding_unknown(self, size: int) -> Add:
        self._expect(addition := counting_unknown(self._principal, size))
        return addition

    def error(self) -> AdcpError:
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + 60
            log.warning("%r is refused new keys by MCP_MAX_STORED_PER_CALLER", self._principal)
        return AdcpError(
            "RATE_LIMITED",
            "The replies kept for your idempotency keys have reached this seller's limit "
            "(MCP_MAX_STORED_PER_CALLER). Retries still work, and room returns as keys expire",
            retry_after=self._period - time.time() % self._period,
        )

    def _expect(self, addition: Add) -> None:
        self._counts[addition.key] = self._counts.get(addition.key, 0) + addition.amount
        self._total += addition.amount
        self._trusted_until = 0

    def _keys(self) -> list[str]:
        now = int(time.time())
        return [f"{self._prefix}{now - now % self._period}", self._prefix + "unknown"]


class Usages(dict[str, Usage]):
    def __init__(self, options: CoreOptions) -> None:
        self._options = options

    def __missing__(self, principal: str) -> Usage:
        if len(self) >= _MOST_CALLERS:
            self.clear()
        return self.setdefault(principal, Usage(principal, self._options))


def _prefix(principal: str) -> str:
    return f"{USAGE}{hashlib.sha256(principal.encode(errors='replace')).hexdigest()[:32]}/"
