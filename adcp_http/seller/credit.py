"""Keeps what a buyer has ordered and not yet paid for within its credit limit.

A buyer with a limit has a running total, which only rises, and so is never too low. The buys are
counted again only when that total would refuse an order.
"""

import asyncio
from collections import defaultdict
from decimal import Decimal

import msgspec

from adcp_http import AdcpError, Documents, Json, Page, round_money, to_decimal
from adcp_http.seller import clock, terms
from adcp_http.seller.delivery.orders import Books, basis_of
from adcp_http.seller.delivery.spend import most_owed
from adcp_http.seller.invoices import ledger
from adcp_http.seller.media_buys import buys, fees
from adcp_http.seller.media_buys.buys import Buy

CREDIT = "credit"
_FEW_BUYS = 200
"""More than these are counted once a minute at most, so that refused orders cost little."""


class Balance(msgspec.Struct, omit_defaults=True):
    """Amounts are by currency, before tax."""

    paid: dict[str, Decimal] = {}
    ordered: dict[str, Decimal] | None = None
    """At least what all the buys can cost. None while nobody keeps it up."""

    def owed(self, currency: str) -> Decimal:
        return (self.ordered or {}).get(currency, Decimal(0)) - self.paid.get(currency, 0)


async def _read(shared: Documents, buyer: str) -> Balance:
    return msgspec.convert(await shared.get(CREDIT, buyer) or {}, Balance)


async def _save(shared: Documents, buyer: str, balance: Balance) -> None:
    await shared.put(CREDIT, buyer, msgspec.to_builtins(balance))


async def settle(shared: Documents, buyer: str, currency: str, amount: Decimal) -> None:
    """Notes a payment, before tax. A negative amount takes one back."""
    balance = await _read(shared, buyer)
    balance.paid[currency] = balance.paid.get(currency, 0) + amount
    await _save(shared, buyer, balance)


async def count_again(shared: Documents, buyer: str) -> None:
    """Drops the running total, as when corrected figures may cost more than it has."""
    await _save(shared, buyer, Balance((await _read(shared, buyer)).paid))


def _most_cost(buy: Buy) -> Decimal:
    """A package that was cancelled after it ran counts in full, until the buy ends."""
    if buy.status == "pending_creatives" and buy.end_time <= clock.now():
        return Decimal(0)  # It never ran, and needs credit again if it is given new dates.
    packages = (each for each in buy.packages if each.has_started or not each.canceled)
    return sum((fees.fee(buy, each) or to_decimal(each.budget) for each in packages), Decimal(0))


class Credit:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._long_count_at: dict[str, str] = {}

    async def take(
        self, shared: Documents, buyer: str, before: Buy | None, after: Buy, *, keep: bool = True
    ) -> None:
        """Refuses a buy that would pass the limit. Without `keep`, that is all that it does."""
        more = _most_cost(after) - (_most_cost(before) if before else 0)
        if more <= 0 or after.has_ended:
            return
        agreed, balance = await terms.read(shared, buyer), await _read(shared, buyer)
        limits = agreed.granted((await self._books.catalogue.current()).publisher).credit_limits
        if not limits:
            if balance.ordered is not None:
                await count_again(shared, buyer)
            return
        currency, limit = after.currency, limits.get(after.currency, Decimal(0))
        is_over = balance.owed(currency) + more > limit
        may_count = self._long_count_at.get(buyer, "") <= clock.now(minutes_ago=1)
        if balance.ordered is None or (is_over and may_count):
            balance.ordered = await self._ordered(buyer)
        if more > (left := limit - balance.owed(currency)):
            raise _over_limit(more, max(left, Decimal(0)), limit, currency)
        if keep:
            balance.ordered[currency] = balance.ordered.get(currency, 0) + more
            await _save(shared, buyer, balance)

    async def owed(self, buyer: str) -> dict[str, Decimal]:
        """What counts against the limit now, by currency."""
        balance = await _read(self._books.shared, buyer)
        balance.ordered = await self._ordered(buyer)
        return {currency: balance.owed(currency) for currency in balance.ordered}

    async def _ordered(self, buyer: str) -> dict[str, Decimal]:
        store, ordered, count = self._books.store_for(buyer), defaultdict[str, Decimal](Decimal), 0
        cursor = None
        while True:
            page = await store.list(buys.BUYS, where={"sandbox": False}, cursor=cursor)
            for stored, cost in zip(page, await self._costs(store, page), strict=True):
                ordered[stored.get("currency", "")] += cost
            count += len(page)
            if (cursor := page.cursor) is None:
                break
        if count > _FEW_BUYS:
            self._long_count_at[buyer] = clock.now()
        return dict(ordered)

    async def _costs(self, store: Documents, page: Page[Json]) -> list[Decimal]:
        """A settled buy costs what it was billed, so its figures are not read."""
        zone = (await self._books.catalogue.current()).publisher.zone
        basis = await basis_of(self._books)
        # What is paid or waived is taken off, so it counts until a credit note says not.
        costs = [
            sum((each.amount for each in billed), Decimal(0))
            for billed in await ledger.billed_for_each(store, page.ids)
        ]
        # Read last, so that a buy which is being billed again never passes for settled at nothing.
        entries = await self._books.shared.get_many(buys.OWNERS, page.ids)

        async def add_unbilled(number: int) -> None:
            buy = buys.as_of_now(page.items[number])
            most = await most_owed(store, buy, zone) if buy.has_ended else _most_cost(buy)
            costs[number] = max(costs[number], most)

        unsettled = (n for n, each in enumerate(entries) if (each or {}).get("settled_on") != basis)
        await asyncio.gather(*map(add_unbilled, unsettled))
        return costs


def _over_limit(asked: Decimal, left: Decimal, limit: Decimal, currency: str) -> AdcpError:
    asked, left, limit = (round_money(each, currency) for each in (asked, left, limit))
    return AdcpError(
        "ACCOUNT_PAYMENT_REQUIRED",
        f"This needs {asked:,} {currency} of credit, and {left:,} of {limit:,} is left: "
        "order less, pay what is owed, or ask the publisher for a higher limit",
        recovery="correctable",
        details={"credit_limit": float(limit), "credit_left": float(left), "currency": currency},
    )
