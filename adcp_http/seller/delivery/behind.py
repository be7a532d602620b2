"""Finds the open orders that are late or short of their goal, so that no page has to."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from adcp_http import Documents, each_item
from adcp_http.seller.delivery.orders import Books, Pace, pace
from adcp_http.seller.media_buys import buys

log = logging.getLogger(__name__)

CHECK_EVERY_SECONDS = 3600
MOST_KEPT = 1000

_WAIT_SECONDS = 5
_FOUND = "upkeep", "orders_behind"
_OPEN = ("pending_creatives", "pending_start", "active", "paused")
_TROUBLES = {
    "late_to_start": "Late to start",
    "under_delivering": "Under-delivering",
    "figures_overdue": "Figures overdue",
}


def troubles(paces: Sequence[Pace]) -> list[str]:
    """What is wrong with any of an order's packages, worst first."""
    return [words for name, words in _TROUBLES.items() if any(getattr(p, name) for p in paces)]


async def pace_if_known(
    seller: Books, media_buy_id: str, *, every_day: bool = False
) -> list[Pace] | None:
    """None if the ad server fails or hangs, so that an order can be seen and stopped even then."""
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            return await pace(seller, media_buy_id, every_day=every_day)
    except Exception:
        log.exception("The delivery of %s could not be read", media_buy_id)
        return None


async def find(seller: Books) -> None:
    found: list[str] = []
    search = partial(seller.shared.search, buys.OWNERS, buys.EVERYONE, sort="created_at")
    async for entry in each_item(partial(search, where={"status": _OPEN})):
        if troubles(await pace_if_known(seller, entry["media_buy_id"]) or ()):
            found.append(entry["media_buy_id"])
            if len(found) == MOST_KEPT:
                break
    await seller.shared.put(*_FOUND, found)


async def last_found(shared: Documents) -> list[str]:
    """Their ids, oldest first. Some may have caught up since."""
    return await shared.get(*_FOUND) or []
