"""The publisher's side of a buyer's accounts: seeing them, and setting their status."""

from adcp_http import AccountBook, AdcpError, Json, Page
from adcp_http.seller.agent import Seller

STATUSES = ("active", "payment_required", "suspended", "closed")
_SHOWN = ("account_id", "name", "operator", "status")


async def of_buyer(
    seller: Seller, buyer: str, *, limit: int = 50, cursor: str | None = None
) -> Page[Json]:
    page = await AccountBook.list_of(seller.store_for(buyer), limit=limit, cursor=cursor)
    return Page([{name: each.get(name) for name in _SHOWN} for each in page], page.cursor)


async def set_status(seller: Seller, buyer: str, account_id: str, status: str) -> Json:
    """Its buys run on. The account's subscribers are told in the same commit."""
    async with seller.transaction() as work:
        if await AccountBook.get(work.store_for(buyer), account_id) is None:
            raise LookupError(f"{buyer} has no account {account_id}")
        try:
            states = await seller.accounts.set_status(work, account_id, status, principal=buyer)
        except AdcpError as error:
            raise ValueError(error.message) from None
    await seller.actions.record("accounts.set_status", account_id, buyer=buyer, status=status)
    return {"account_id": account_id, "previous_status": states["previous_state"], "status": status}
