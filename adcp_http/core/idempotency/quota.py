"""Keeps one caller from filling the store with keys: their rate, and the bytes that they hold."""

import hashlib
import logging
import math
import time
from collections.abc import Hashable

from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.options import CoreOptions
from adcp_http.store import Add, Check, Operation, Store

log = logging.getLogger(__name__)


class Allowance:
    """How much each may spend in one period, counted by this worker alone."""

    def __init__(self, limit: float, seconds: float) -> None:
        self.renews_at = 0.0
        self._limit = limit
        self._seconds = seconds
        self._spent: dict[Hashable, int] = {}

    def has_room(self, spender: Hashable, amount: int = 0) -> bool:
        if (now := time.monotonic()) >= self.renews_at:
            self._spent, self.renews_at = {}, now + self._seconds
        return self._spent.get(spender, 0) + amount < self._limit

    def spend(self, spender: Hashable, amount: int = 1) -> None:
        self._spent[spender] = self._spent.get(spender, 0) + amount

    def give_back(self, spender: Hashable) -> bool:
        """False if it has spent nothing in this period."""
        if spent := self._spent.get(spender):
            self._spent[spender] = spent - 1
        return bool(spent)


class NewKeyLimit:
    """An allowance for each account, within one for the caller, who can make accounts up."""

    def __init__(self, options: CoreOptions) -> None:
        per_account = options.new_keys_per_minute or math.inf
        per_caller = options.new_keys_per_caller_per_minute
        self._accounts = Allowance(per_account, 60)
        self._callers = Allowance(
            2 * per_account if per_caller is None else per_caller or math.inf, 60
        )

    def take(self, call: Call) -> bool:
        # Reads count apart, so that a buyer who polls with keys can still book.
        caller = call.principal, call.tool.mutating
        account = caller, call.account_id
        if has_room := self._callers.has_room(caller) and self._accounts.has_room(account):
            self._callers.spend(caller)
            self._accounts.spend(account)
        return has_room

    def give_back(self, call: Call) -> None:
        caller = call.principal, call.tool.mutating
        if self._accounts.give_back((caller, call.account_id)):
            self._callers.give_back(caller)

    def error(self) -> AdcpError:
        wait = max(self._callers.renews_at - time.monotonic(), 1)
        return AdcpError("RATE_LIMITED", "Too many new idempotency keys", retry_after=wait)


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
