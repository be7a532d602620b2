"""What a buy, or a request that waits, takes from the publisher: its stock and its credit.

Each function runs in the commit that it belongs to, and may raise `AdcpError` to refuse it.
"""

from adcp_http import Documents
from adcp_http.seller.media_buys.buys import Buy


async def change(
    shared: Documents, principal: str, before: Buy | None, after: Buy, task_id: str | None = None
) -> None:
    """A buy is about to be saved. `task_id` is the request that so stops waiting, if approved."""


async def begin_waiting(
    shared: Documents, principal: str, task_id: str, before: Buy | None, after: Buy, lapses_at: str
) -> None:
    """A request begins to wait for the publisher. `after` is the buy as it would be."""


async def stop_waiting(shared: Documents, principal: str, task_id: str) -> None:
    """A request has ended without being carried out."""
