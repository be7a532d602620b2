"""The seller's part in exporting and erasing a buyer: what it keeps in shared documents."""

from msgspec import to_builtins

from adcp_http import Json, ProposalBook
from adcp_http.seller import notices, terms
from adcp_http.seller.creatives import queue
from adcp_http.seller.credit import CREDIT
from adcp_http.seller.delivery.orders import Books
from adcp_http.seller.invoices import drafts, ledger
from adcp_http.seller.media_buys import buys, waiting
from adcp_http.seller.stock.reservations import Stock

_BY_BUYER = terms.TERMS, CREDIT


class BuyerRecords:
    def __init__(self, seller: Books, stock: Stock) -> None:
        self._seller = seller
        self._stock = stock

    async def obstacles(self, buyer: str) -> list[str]:
        store, found = self._seller.store_for(buyer), []
        async for id, _ in store.items(buys.BUYS, where={"sandbox": False}):
            if (buy := await buys.read(store, id)) and not buy.has_ended:
                found.append(f"Media buy {id} is {buy.status}: cancel it, or let it end")
        return found + await drafts.unbilled(self._seller, buyer)

    async def export(self, buyer: str) -> Json:
        shared, invoices = self._seller.shared, []
        async for invoice in ledger.each_invoice(shared, buyer):
            balance = await ledger.balance(shared, invoice.number or "")
            invoices.append(to_builtins(invoice) | {"balance": to_builtins(balance)})
        return {name: await shared.get(name, buyer) for name in _BY_BUYER} | {"invoices": invoices}

    async def erase(self, buyer: str) -> list[str]:
        shared = self._seller.shared
        await self._stock.forget(buyer)
        await queue.forget(shared, buyer)
        await ProposalBook.forget(shared, buyer)
        await notices.forget(shared, buyer)
        scope = buys.scope_of(buyer)
        while left := await shared.search(waiting.WAITING, scope, sort="since"):
            for record in left:
                await shared.delete(waiting.WAITING, record["task_id"])
        async for id, _ in self._seller.store_for(buyer).items(buys.BUYS, where={"sandbox": False}):
            await shared.delete(buys.OWNERS, id)
        for collection in _BY_BUYER:
            await shared.delete(collection, buyer)
        count = (await ledger.balances(shared, buyer=buyer, limit=1)).total_count
        return (
            [f"Its issued invoices and credit notes ({count}), for your accounts"] if count else []
        )
