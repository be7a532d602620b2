"""What a buy, or a request that waits, takes from the publisher: its stock and its credit."""

from adcp_http import Documents
from adcp_http.seller.credit import CREDIT, Credit
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.stock.reservations import LEDGERS, Holds, Stock


class Commitments:
    """Each method runs in the commit that it belongs to, and may raise `AdcpError` to refuse it.

    A sandbox buy never runs and is never billed, so it takes nothing.
    """

    def __init__(self, stock: Stock, credit: Credit) -> None:
        self._stock = stock
        self._credit = credit

    @staticmethod
    async def read_ahead(shared: Documents, principal: str, new: Buy) -> None:
        """Has what `change` needs for a new buy come with the next read."""
        if not new.sandbox:
            await shared.read_ahead(LEDGERS, {each.product_id or "" for each in new.packages})
            await shared.read_ahead(CREDIT, [principal])

    async def change(
        self,
        shared: Documents,
        principal: str,
        before: Buy | None,
        after: Buy,
        task_id: str | None = None,
    ) -> None:
        """A buy is about to be saved. `task_id` is the request that is so approved."""
        if after.sandbox:
            return
        held = await self._stock.release(shared, task_id) if task_id else {}
        held |= await self._take_over_hold(shared, before, after)
        await self._stock.book(shared, principal, before, after, held)
        await self._credit.take(shared, principal, before, after)

    async def begin_waiting(
        self,
        shared: Documents,
        principal: str,
        task_id: str,
        before: Buy | None,
        after: Buy,
        lapses_at: str,
    ) -> None:
        """A request begins to wait for the publisher. `after` is the buy as it would be."""
        if not after.sandbox:
            held = await self._take_over_hold(shared, before, after)
            await self._stock.hold(shared, principal, task_id, before, after, held, lapses_at)
            await self._credit.take(shared, principal, before, after, keep=False)

    async def stop_waiting(self, shared: Documents, principal: str, task_id: str) -> None:
        """A request has ended without being carried out."""
        await self._stock.release(shared, task_id)

    async def _take_over_hold(self, shared: Documents, before: Buy | None, after: Buy) -> Holds:
        """A proposal that is being accepted gives its stock to the order."""
        if after.proposal and after.proposal != (before and before.proposal):
            return await self._stock.release(shared, after.proposal["proposal_id"])
        return {}
