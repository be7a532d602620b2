"""The list of all buyers' live buys: finding one by id, and keeping it true as they move on."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress

from adcp_http import AdcpServer, DocumentChanged, Documents, Json
from adcp_http.seller import clock
from adcp_http.seller.allowance import in_batches
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import Buy

_AT_ONE_GO = 50


async def find(
    shared: Documents, store_for: Callable[[str], Documents], media_buy_id: str
) -> tuple[str, Buy] | None:
    """Its buyer, and the buy."""
    owner = await shared.get(buys.OWNERS, media_buy_id)
    buy = owner and await buys.read(store_for(owner["principal"]), media_buy_id)
    return (owner["principal"], buy) if buy else None


async def owned(server: AdcpServer, media_buy_id: str) -> tuple[str, Buy]:
    if found := await find(server.shared, server.store_for, media_buy_id):
        return found
    raise not_found(media_buy_id)


def not_found(media_buy_id: str) -> LookupError:
    return LookupError(f"There is no live media buy {media_buy_id} in this store")


async def buys_of(
    store_for: Callable[[str], Documents], entries: Iterable[Json]
) -> AsyncIterator[list[tuple[str, Buy]]]:
    """The buys of these entries of the list, each with its buyer: oldest first, a few at a time."""
    owners = {entry["media_buy_id"]: entry["principal"] for entry in entries}
    for ids in in_batches(sorted(owners)):
        found = await asyncio.gather(*(buys.read(store_for(owners[id]), id) for id in ids))
        yield [(owners[buy.media_buy_id], buy) for buy in found if buy]


async def add_earlier(shared: Documents, store_for: Callable[[str], Documents]) -> None:
    async def add(batch: Documents, entry: Json) -> None:
        if buy := await buys.read(store_for(entry["principal"]), entry["media_buy_id"]):
            await buys.enlist(batch, entry["principal"], buy)

    await shared.backfill(buys.OWNERS, add)


async def catch_up(server: AdcpServer) -> None:
    """Costs two reads unless a buy has started or ended since the last time."""
    await add_earlier(server.shared, server.store_for)
    limit = 1
    while due := [
        each
        for each in await server.shared.list(buys.COMING, limit=limit)
        if each[0] <= clock.now()
    ]:
        limit = _AT_ONE_GO
        with suppress(DocumentChanged):  # What is left is found again.
            async with server.transaction() as work:
                for moment, id in due:
                    await work.shared.delete(buys.COMING, f"{moment} {id}")
                    if found := await find(work.shared, work.store_for, id):
                        await buys.enlist(work.shared, *found)
