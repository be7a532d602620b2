"""Orders with their delivery, outside a call: one by its id, or all that are not settled."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from adcp_http import AuthInfo, Documents, Json, each_item
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.delivery.figures import BuyContext
from adcp_http.seller.delivery.reports import Delivery
from adcp_http.seller.delivery.spend import PackageDelivery
from adcp_http.seller.invoices import ledger
from adcp_http.seller.invoices.ledger import Billed
from adcp_http.seller.media_buys import buys, directory
from adcp_http.seller.media_buys.buys import Buy


class Books(Protocol):
    """The parts of a `Seller` that say what has run and what it costs."""

    catalogue: LiveCatalogue
    delivery: Delivery

    @property
    def shared(self) -> Documents: ...

    def store_for(self, principal: str) -> Documents: ...


@dataclass(frozen=True)
class Order:
    principal: str
    buy: Buy
    packages: list[PackageDelivery]
    from_ad_server: bool
    billed: list[Billed]


async def read_order(
    seller: Books, id: str, shared: Documents, store_for: Callable[[str], Documents]
) -> Order | None:
    """Through these documents, so that a transaction notices if any of it changes."""
    if not (found := await directory.find(shared, store_for, id)):
        return None
    principal, buy = found
    return await _order(seller, principal, buy, store_for(principal), shared)


async def _order(
    seller: Books, principal: str, buy: Buy, store: Documents, shared: Documents
) -> Order:
    ctx = BuyContext(AuthInfo(principal), buy.account_id, store, shared)
    packages = await seller.delivery.of(buy, ctx)
    billed = await ledger.billed(store, buy.media_buy_id)
    return Order(principal, buy, packages, bool(seller.delivery.ad_server), billed)


async def live_order(seller: Books, id: str) -> Order:
    if (order := await read_order(seller, id, seller.shared, seller.store_for)) is None:
        raise directory.not_found(id)
    return order


async def basis_of(seller: Books) -> str:
    """The settings that decide what an ended buy costs. It is settled only while they stay."""
    zone = (await seller.catalogue.current()).publisher.zone
    return f"{'ad server' if seller.delivery.ad_server else 'recorded'} {zone.key}"


async def unsettled_orders(
    seller: Books, principal: str | None = None, month: str | None = None
) -> AsyncIterator[Order]:
    """Live buys that may have something to bill, or a note in `month`'s drafts, oldest first."""
    entries = [e async for e in _unsettled(seller, month) if principal in (None, e["principal"])]
    async for some in directory.buys_of(seller.store_for, entries):
        reads = (_order(seller, by, buy, seller.store_for(by), seller.shared) for by, buy in some)
        for order in await asyncio.gather(*reads):
            yield order


async def _unsettled(seller: Books, month: str | None) -> AsyncIterator[Json]:
    """The index comes last, since a buy that leaves one of the other lists meanwhile joins it."""
    shared = seller.shared
    await directory.add_earlier(shared, seller.store_for)
    search = partial(shared.search, buys.OWNERS, sort="created_at", limit=500)
    bases = {each.get("settled_on") for each, _ in await shared.counts(buys.OWNERS, buys.EVERYONE)}
    if others := bases - {None, await basis_of(seller)}:
        async for entry in each_item(partial(search, buys.EVERYONE, where={"settled_on": others})):
            yield entry
    if month:
        async for entry in each_item(partial(search, buys.scope_noted_in(month))):
            yield entry
    async for entry in shared.each(buys.OWNERS, where=buys.UNSETTLED):
        yield entry
