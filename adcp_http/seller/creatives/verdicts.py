"""The publisher's side of creatives: what waits for review, and approving or rejecting it."""

import asyncio

from adcp_http import AccountBook, AdcpServer, Json, Page
from adcp_http.seller.creatives import content, library, queue, review, uses
from adcp_http.seller.creatives.assignments import Batch
from adcp_http.seller.creatives.library import Creative
from adcp_http.seller.media_buys import buys, directory

_QUEUE_IS_WHOLE = ("upgrades", "creatives_waiting")
_PRIVATE = ("key", "sandbox", "replaced_unseen")
_REPLACED = "The buyer has changed this creative since it was shown: look at it again"
_UNSEEN = (
    "The buyer has changed this creative: look at it in `creatives` or `orders`, and approve it by "
    "its review_id, or with the `content` that is shown there"
)


async def waiting(seller: AdcpServer, *, limit: int = 50, cursor: str | None = None) -> Page[Json]:
    """Every buyer's creatives that wait for review, oldest first, whether in a buy or not."""
    await queue_older_records(seller)
    page = await queue.page(seller.shared, limit=limit, cursor=cursor)
    found = await asyncio.gather(*(_waiting(seller, entry) for entry in page))
    return Page([each for each in found if each], page.cursor, page.total_count)


async def find(seller: AdcpServer, review_id: str) -> Json | None:
    """One item of `waiting`, or None if that content waits no longer."""
    entry = await queue.read(seller.shared, review_id)
    return await _waiting(seller, entry) if entry else None


async def about(seller: AdcpServer, buyer: str, key: str) -> Json | None:
    """A live creative of any status, with the buys that use it."""
    store = seller.store_for(buyer)
    creative, packages = await asyncio.gather(library.read(store, key), uses.read(store, [key]))
    if creative is None or creative.sandbox:
        return None
    return {"buyer": buyer} | shown(creative) | {"media_buy_ids": _buy_ids(packages[key])}


def shown(creative: Creative) -> Json:
    """As the publisher sees it. `content` is the fingerprint that a verdict can name."""
    fields = {name: value for name, value in creative.to_json().items() if name not in _PRIVATE}
    return fields | {"content": content.fingerprint(creative.given)}


async def decide(
    seller: AdcpServer, review_id: str, status: str, reason: str | None = None
) -> Json:
    """Approves or rejects an item of `waiting`. Its id names that very content."""
    if (item := await find(seller, review_id)) is None:
        raise LookupError(
            f"No creative waits as {review_id}: it has had its verdict, or the buyer has changed it"
        )
    key = library.key_in(item["account_id"], item["creative_id"])
    return await judge(seller, item["buyer"], key, status, reason, item["content"])


async def review_creative(
    seller: AdcpServer,
    media_buy_id: str,
    creative_id: str,
    status: str,
    reason: str | None = None,
    *,
    content: str | None = None,
) -> Json:
    """Approves or rejects a creative, in every buy of the account that this buy belongs to."""
    buyer, buy = await directory.owned(seller, media_buy_id)
    await queue_older_records(seller)
    key = library.key_in(buy.account_id, creative_id)
    return await judge(seller, buyer, key, status, reason, content)


async def queue_older_records(seller: AdcpServer) -> None:
    """The first release kept no queue. There, only a buyer with a buy had creatives that wait."""
    if await seller.shared.get(*_QUEUE_IS_WHOLE):
        return
    for buyer in {owner["principal"] async for owner in seller.shared.each(buys.OWNERS)}:
        async for older in library.with_status(seller.store_for(buyer), "pending_review"):
            if older.review_id is None:
                async with seller.transaction() as work:
                    batch = Batch(work.store_for(buyer), work.shared, buyer)
                    if creative := await batch.creative(older.key):
                        creative.replaced_unseen = True  # Only a change made one wait there.
                        await batch.save(creative)
    await seller.shared.put(*_QUEUE_IS_WHOLE, True)


async def _waiting(seller: AdcpServer, entry: queue.Entry) -> Json | None:
    found = await about(seller, entry.buyer, entry.key)
    if found is None or found.get("review_id") != entry.review_id:
        return None
    return {"review_id": entry.review_id, "since": entry.since} | found


async def judge(
    seller: AdcpServer, buyer: str, key: str, status: str, reason: str | None, seen: str | None
) -> Json:
    """`seen` is the `content` that was shown."""
    if status not in ("approved", "rejected"):
        raise ValueError(f"A verdict is approved or rejected, not {status!r}")
    await library.list_older_records(seller.store_for(buyer))
    packages, creative_id = await uses.read(seller.store_for(buyer), [key]), key.partition("/")[2]
    turn = seller.turn(buyer, media_buy_id=_buy_ids(packages[key]), creative_id=creative_id)
    async with turn, seller.transaction() as work:
        batch = Batch(work.store_for(buyer), work.shared, buyer)
        if (creative := await batch.creative(key)) is None:
            raise LookupError(f"That account has no creative {creative_id!r}")
        fingerprint = content.fingerprint(creative.given)
        if seen not in (None, fingerprint):
            raise ValueError(_REPLACED)
        if seen:
            creative.replaced_unseen = False
        elif creative.replaced_unseen and status == "approved" != creative.status:
            raise ValueError(_UNSEEN)
        previous = creative.status
        await review.decide(batch, creative, status, reason if status == "rejected" else None)
        if creative.account_id and (event := review.status_changed(creative, previous)):
            await AccountBook.notify(work, creative.account_id, event, principal=buyer)
    action = "creatives.approve" if status == "approved" else "creatives.reject"
    await seller.actions.record(
        action, creative_id, buyer=buyer, content=fingerprint, reason=reason
    )
    return {"buyer": buyer} | shown(creative)


def _buy_ids(packages: uses.Uses) -> list[str]:
    return sorted(set(map(buys.buy_id_of, packages)))
