"""The publisher's side of creatives: approving and rejecting them."""

from adcp_http.seller.agent import Seller
from adcp_http.seller.creatives import review
from adcp_http.seller.creatives.assignments import uses_of
from adcp_http.seller.media_buys.buys import buy_id_of
from adcp_http.seller.media_buys.orders import creative_key, owned


async def review_creative(
    seller: Seller, media_buy_id: str, creative_id: str, status: str, reason: str | None
) -> None:
    """Approves or rejects a creative, in every buy of the account that this buy belongs to."""
    principal, buy = await owned(seller, media_buy_id)
    key = creative_key(buy, creative_id)
    buy_ids = map(buy_id_of, await uses_of(seller.store_for(principal), key))
    turn = seller.turn(principal, media_buy_id=buy_ids, creative_id=creative_id)
    async with turn, seller.transaction() as work:
        await review.decide(work.store_for(principal), key, status, reason)
