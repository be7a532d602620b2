"""Keeps the list of all buyers' buys true as they start and end, and adds the first release's."""

from collections.abc import Callable
from contextlib import suppress

from adcp_http import AdcpServer, DocumentChanged, Documents, Json
from adcp_http.seller import clock
from adcp_http.seller.media_buys import buys

_AT_ONE_GO = 50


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
                    owner = await work.shared.get(buys.OWNERS, id)
                    buy = owner and await buys.read(work.store_for(owner["principal"]), id)
                    if buy:
                        await buys.enlist(work.shared, owner["principal"], buy)
