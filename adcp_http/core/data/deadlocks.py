"""Finds transactions that wait for each other's holds, in whichever workers they run."""

import asyncio
from contextlib import suppress

from adcp_http.core.data.backoff import pauses
from adcp_http.store import Put, Store, StoreUnavailable

_WAITS = "wait/"
_FIRST_LOOK_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5


async def until_chosen(store: Store, waiter: bytes, wanted: str) -> None:
    """Returns if `waiter` is in a circle of waits, and is the one that must give way.

    `wanted` is the key of a hold, whose value names its holder.
    """
    notice = Put(_WAITS + waiter.decode(), wanted.encode(), 4 * _LONGEST_PAUSE_SECONDS)
    for pause in pauses(_FIRST_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS):
        await asyncio.sleep(pause)
        with suppress(StoreUnavailable):
            await store.commit([notice], durable=False)
            # Whoever waits for the lowest key holds a higher one, so it is out of order.
            if wanted == min(await _circle(store, waiter, wanted), default=None):
                return


async def _circle(store: Store, waiter: bytes, wanted: str) -> list[str]:
    """The holds through which `waiter` waits for itself, if it does."""
    path = [wanted]
    while holder := (await store.get(path[-1]))[0]:
        if holder == waiter:
            return path if len(path) > 1 else []
        (following,) = await store.get(_WAITS + holder.decode())
        if following is None or following.decode() in path:
            break
        path.append(following.decode())
    return []
