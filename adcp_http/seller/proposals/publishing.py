"""The publisher's side of proposals: seeing them, and approving or withdrawing a held one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from adcp_http import DocumentChanged, Documents, Page, Proposal
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller
from adcp_http.seller.media_buys.orders import checked_reason


async def search(
    seller: Seller,
    *,
    status: str | None = None,
    buyer: str | None = None,
    limit: int = 50,
    cursor: str | None = None,
) -> Page[Proposal]:
    """Live accounts' proposals that are more than drafts, newest first."""
    return await seller.proposals.book.search(
        seller.shared, seller.store_for, principal=buyer, status=status, limit=limit, cursor=cursor
    )


async def find(seller: Seller, proposal_id: str) -> Proposal:
    book = seller.proposals.book
    buyer = await book.owner(seller.shared, proposal_id)
    if not (found := buyer and await book.get(seller.store_for(buyer), proposal_id)):
        raise LookupError(f"There is no proposal {proposal_id} in this store")
    return found


def would_wait(proposal: Proposal) -> bool:
    """Whether it is held, and its order would still need the publisher's approval."""
    products = proposal.state.get("products", ())
    is_guaranteed = any(each["delivery_type"] == "guaranteed" for each in products)
    is_open = proposal.is_held and "approved_at" not in proposal.state
    return is_open and is_guaranteed and proposal.kind != "media_buy_cancellation"


async def approve(seller: Seller, proposal_id: str) -> None:
    """Its order is then booked without waiting, if it is accepted just as it is."""
    async with _changing(seller, proposal_id) as (proposal, store, shared):
        if not would_wait(proposal):
            raise ValueError("This proposal is no longer held, or needs no approval")
        proposal.state["approved_at"] = clock.now()
        await seller.proposals.book.save(store, shared, proposal)
    await seller.actions.record("proposals.approve", proposal_id, buyer=proposal.principal)


async def withdraw(seller: Seller, proposal_id: str, reason: str) -> None:
    """Frees its stock. The buyer is told the reason if it tries to accept."""
    async with _changing(seller, proposal_id) as (proposal, store, shared):
        buyer = proposal.principal
        await seller.proposals.book.withdraw(store, shared, proposal, checked_reason(reason))
        await seller.commitments.stop_waiting(shared, buyer, proposal_id)
    await seller.actions.record("proposals.withdraw", proposal_id, buyer=buyer, reason=reason)


@asynccontextmanager
async def _changing(
    seller: Seller, proposal_id: str
) -> AsyncIterator[tuple[Proposal, Documents, Documents]]:
    buyer = (await find(seller, proposal_id)).principal
    try:
        async with seller.transaction() as work:
            store = work.store_for(buyer)
            if (proposal := await seller.proposals.book.get(store, proposal_id)) is None:
                raise ValueError("This proposal is no longer held")
            yield proposal, store, work.shared
    except DocumentChanged:
        raise ValueError("This proposal or its stock has just changed: look at it again") from None
