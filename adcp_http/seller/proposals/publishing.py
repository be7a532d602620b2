"""The publisher's side of proposals: seeing them, and approving one before it is accepted."""

from adcp_http import DocumentChanged, Page, Proposal
from adcp_http.seller import clock
from adcp_http.seller.agent import Seller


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
    book, buyer = seller.proposals.book, (await find(seller, proposal_id)).principal
    try:
        async with seller.transaction() as work:
            proposal = await book.get(store := work.store_for(buyer), proposal_id)
            if not proposal or not would_wait(proposal):
                raise ValueError("This proposal is no longer held, or needs no approval")
            proposal.state["approved_at"] = clock.now()
            await book.save(store, work.shared, proposal)
    except DocumentChanged:
        raise ValueError("The buyer has just answered this proposal: look at it again") from None
    await seller.actions.record("proposals.approve", proposal_id, buyer=buyer)
