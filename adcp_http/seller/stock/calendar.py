"""The publisher's side of stock: seeing it day by day, and blocking what was sold elsewhere."""

from datetime import date

from msgspec import Struct

from adcp_http import AdcpError, Page, new_id, paginate
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.stock.ledger import WHOLE_DAY, Capacity, Ledger, Reservation
from adcp_http.seller.stock.reservations import capacity_in, hold_ledger, save_ledger
from adcp_http.seller.stock.spans import DAY, LAST_DAY, Span, bookable, within

_MOST_DAYS = 366


class Taken(Struct):
    id: str
    """A media buy's, a waiting task's, a proposal's or a block's."""
    kind: str
    buyer: str | None
    note: str | None
    first: date
    last: date
    daily_impressions: int | None
    """None for whole days."""


class Day(Struct):
    date: date
    is_free: bool
    """Whether anything can still be sold."""
    impressions_left: int | None
    taken_by: list[str]
    taken_as: str | None
    """`hold` if any of it may yet come free by itself, else `order` if any is sold, or `block`."""


class ProductStock(Struct):
    product_id: str
    name: str
    exclusive: bool
    daily_impressions: int | None
    days: list[Day]
    taken: list[Taken]


async def calendar(
    seller: Seller,
    first: date,
    last: date,
    *,
    product_id: str | None = None,
    limit: int = 20,
    cursor: str | None = None,
) -> Page[ProductStock]:
    """The products that have a limit, each with these days."""
    if not 0 <= (last - first).days < _MOST_DAYS or last >= LAST_DAY:
        raise ValueError(f"Give a first and a last day in order, {_MOST_DAYS} days apart at most")
    catalogue = await seller.catalogue.current()
    if product_id:
        _capacity(catalogue, product_id)
    ids = [id for id in catalogue.entries if capacity_in(catalogue, id)]
    page = paginate([product_id] if product_id else ids, limit=limit, cursor=cursor)
    ledgers = await seller.stock.ledgers(page)
    shown = [_stock_of(catalogue, id, ledger, first, last) for id, ledger in ledgers.items()]
    return Page(shown, page.cursor)


async def block(
    seller: Seller,
    product_id: str,
    first: date,
    last: date,
    *,
    daily_impressions: int | None = None,
    note: str | None = None,
) -> str:
    """Takes whole days off sale, or so many impressions on each. Gives the block's id."""
    catalogue = await seller.catalogue.current()
    capacity, today = _capacity(catalogue, product_id), catalogue.today
    if not max(first, today) <= last < LAST_DAY:
        raise ValueError("The last day must not be before the first, or before today")
    if daily_impressions is not None and capacity.exclusive:
        raise ValueError(f"{product_id} is sold by the whole day: leave the impressions out")
    if daily_impressions is not None and not 1 <= daily_impressions <= capacity.whole:
        raise ValueError(
            f"Block from 1 to {capacity.whole:,} impressions a day, or leave them out to block all"
        )
    id, span = new_id("block"), Span(first, last, daily_impressions or WHOLE_DAY)
    wanted = Reservation("block", {id: [span]}, note=note)
    await seller.stock.ledgers([product_id])
    async with seller.transaction() as work:
        ledger = await hold_ledger(work.shared, product_id)
        await seller.stock.follow_zone(product_id, ledger, catalogue)
        try:
            ledger.require_room(product_id, capacity, id, wanted, today)
        except AdcpError as error:
            raise ValueError(error.message) from None
        ledger.reservations[id] = wanted
        await save_ledger(work.shared, product_id, ledger)
    details = {"first": str(first), "last": str(last), "daily_impressions": daily_impressions}
    await seller.actions.record("stock.block", product_id, block_id=id, note=note, **details)
    return id


async def block_ids(seller: Seller, product_id: str) -> list[str]:
    ledger = (await seller.stock.ledgers([product_id])).get(product_id, Ledger())
    return sorted(id for id, each in ledger.reservations.items() if each.kind == "block")


async def unblock(seller: Seller, product_id: str, block_id: str) -> None:
    async with seller.transaction() as work:
        ledger = await hold_ledger(work.shared, product_id)
        removed = ledger.reservations.pop(block_id, None)
        if removed is None or removed.kind != "block":
            raise LookupError(f"{product_id} has no block {block_id}")
        await save_ledger(work.shared, product_id, ledger)
    await seller.actions.record("stock.unblock", product_id, block_id=block_id)


def _capacity(catalogue: Catalogue, product_id: str) -> Capacity:
    if capacity := Capacity.of(catalogue.entry(product_id)):
        return capacity
    raise ValueError(
        f"{product_id} has no limit: make it exclusive or give it daily_impressions, "
        "in the catalogue"
    )


def _stock_of(
    catalogue: Catalogue, product_id: str, ledger: Ledger, first: date, last: date
) -> ProductStock:
    capacity = _capacity(catalogue, product_id)
    taken = [
        Taken(id, each.kind, each.buyer, each.note, span.first, span.last, _count(span, capacity))
        for id, each in ledger.reservations.items()
        for span in each.spans_of(sorted(each.changed))
        if span.first <= last and span.last >= first and not each.has_expired
    ]
    left, days = ledger.left(capacity, first, last), []
    for day in (first + number * DAY for number in range((last - first).days + 1)):
        amount = bookable(sum(span.amount for span in within(left, day, day)))
        kinds = {each.id: each.kind for each in taken if each.first <= day <= each.last}
        kind = next((each for each in ("hold", "order", "block") if each in kinds.values()), None)
        count = amount if capacity.impressions else None
        days.append(Day(day, amount > 0, count, list(kinds), kind))
    name = catalogue.entries[product_id].name
    return ProductStock(product_id, name, capacity.exclusive, capacity.impressions, days, taken)


def _count(span: Span, capacity: Capacity) -> int | None:
    return None if capacity.exclusive or span.amount < 0 else round(span.amount)
