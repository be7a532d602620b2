"""Exact counts of records that expire.

Nothing runs when a record expires, so it cannot be subtracted then. Instead its expiry is rounded
up, and all the records that end together share a counter which ends with them.
"""

import math
import time
from collections import Counter

from adcp_http.store.base import Add, Store, scan_all

NEVER = 0
_STEPS = 32


def expiry_after(ttl: float | None) -> int:
    """When a counted record ends, in milliseconds: no later than `longest(ttl)` from now."""
    if ttl is None:
        return NEVER
    step = math.ceil(ttl * 1000 / _STEPS)
    return math.ceil((time.time() + ttl) * 1000 / step) * step


def longest(ttl: float) -> float:
    return ttl + ttl / _STEPS + 0.001


def ttl_until(expiry: int) -> float | None:
    return None if expiry == NEVER else max(expiry / 1000 - time.time(), 0.001)


def count(name: str, amount: int, expiry: int = NEVER) -> Add:
    return Add(f"{name}/{expiry}", amount, ttl_until(expiry))


async def read_counts(store: Store, prefix: str) -> Counter[str]:
    """The counts above zero whose names have this prefix, by the rest of the name."""
    counts: Counter[str] = Counter()
    now = time.time() * 1000
    async for key, amount in scan_all(store, prefix):
        name, _, expiry = key.removeprefix(prefix).rpartition("/")
        if not NEVER < int(expiry) <= now:
            counts[name] += int(amount)
    return +counts
