"""Takes and frees stock, in the commit of the order that causes it.

A product has a ledger from the time when it first has a limit. Other products have none, so that
their orders never wait for each other.
"""

from collections.abc import AsyncIterator, Iterable
from datetime import date, datetime

import msgspec

from adcp_http import AdcpError, AdcpServer, DocumentChanged, Documents
from adcp_http.seller import clock
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.media_buys import buys, directory
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.stock import demand
from adcp_http.seller.stock.ledger import Capacity, Ledger, Reservation
from adcp_http.seller.stock.spans import DAY

LEDGERS = "stock"
_HOLDS = "stock_holds"
"""What each waiting request asks of each product, whether that has a ledger or not."""
PAST_KEPT = 100 * DAY
_LEDGERS_AT_ONCE = 100
_CHARGED_BY_RESULT = ("cpc", "cpcv")

Holds = dict[str, Reservation]


def capacity_in(catalogue: Catalogue, product_id: str) -> Capacity | None:
    return Capacity.of(catalogue.entries.get(product_id))


async def read_ledger(shared: Documents, product_id: str) -> Ledger | None:
    return (await _read_ledgers(shared, [product_id]))[0]


async def _read_ledgers(shared: Documents, product_ids: Iterable[str]) -> list[Ledger | None]:
    stored = await shared.get_many(LEDGERS, product_ids)
    return [None if each is None else msgspec.convert(each, Ledger) for each in stored]


async def hold_ledger(shared: Documents, product_id: str) -> Ledger:
    return msgspec.convert(await shared.hold(LEDGERS, product_id) or {}, Ledger)


def _oldest_kept() -> date:
    return date.fromisoformat(clock.now()[:10]) - PAST_KEPT


async def save_ledger(shared: Documents, product_id: str, ledger: Ledger) -> None:
    ledger.forget_before(_oldest_kept())
    await shared.put(LEDGERS, product_id, msgspec.to_builtins(ledger))


class Stock:
    def __init__(self, server: AdcpServer, catalogue: LiveCatalogue) -> None:
        self._server = server
        self._catalogue = catalogue

    async def book(
        self, shared: Documents, buyer: str, before: Buy | None, after: Buy, held: Holds
    ) -> None:
        """Raises `PRODUCT_UNAVAILABLE` unless there is room for the buy as it now is.

        `held` is what has just been released for it.
        """
        blank = Reservation("order", {}, buyer)
        await self._reserve(shared, after.media_buy_id, before, after, blank, held)

    async def hold(
        self,
        shared: Documents,
        buyer: str,
        id: str,
        before: Buy | None,
        after: Buy,
        held: Holds,
        until: str,
    ) -> None:
        """Like `book`, for a buy that is not agreed yet. It ends with `release`, or by itself."""
        changed = before.media_buy_id if before else None
        blank = Reservation("hold", {}, buyer, changed, until)
        if holds := await self._reserve(shared, id, before, after, blank, held):
            left = datetime.fromisoformat(until) - datetime.fromisoformat(clock.now())
            ttl = min(max(left, DAY), 3650 * DAY).total_seconds()
            await shared.put(_HOLDS, id, msgspec.to_builtins(holds), ttl=ttl)

    async def release(self, shared: Documents, id: str) -> Holds:
        if (holds := await shared.get(_HOLDS, id)) is None:
            return {}
        await shared.delete(_HOLDS, id)
        for product_id in holds:
            ledger = await read_ledger(shared, product_id)
            if ledger is not None:
                ledger.reservations[id] = Reservation("hold", {})
                await save_ledger(shared, product_id, ledger)
        return msgspec.convert(holds, Holds)

    async def forget(self, buyer: str) -> None:
        """Takes a buyer that is being erased out of every hold and ledger."""
        shared = self._server.shared
        async for id, stored in shared.items(_HOLDS):
            if any(each.buyer == buyer for each in msgspec.convert(stored, Holds).values()):
                await shared.delete(_HOLDS, id)
        async for product_id, stored in shared.items(LEDGERS):
            reserved = msgspec.convert(stored, Ledger).reservations
            if theirs := [id for id, each in reserved.items() if each.buyer == buyer]:
                async with self._server.transaction() as work:
                    ledger = await hold_ledger(work.shared, product_id)
                    for id in theirs:
                        ledger.reservations.pop(id, None)
                    await save_ledger(work.shared, product_id, ledger)

    async def ledgers(self, product_ids: Iterable[str]) -> dict[str, Ledger]:
        """Those of the products that have a limit, as they are stored now."""
        catalogue = await self._catalogue.current()
        limited = [id for id in product_ids if capacity_in(catalogue, id)]
        found = await self._counted(limited)
        if len(found) < len(limited):
            await self._count(catalogue)
            found = await self._counted(limited)
        for product_id, ledger in found.items():
            if ledger.timezone:
                await self.follow_zone(product_id, ledger, catalogue)
        return found

    async def follow_zone(self, product_id: str, ledger: Ledger, catalogue: Catalogue) -> None:
        """Moves its orders to the days that they touch, if the time zone is no longer its own.

        Holds stay where they are, since each is checked again when it becomes an order.
        """
        zone, today = catalogue.publisher.zone, catalogue.today
        if ledger.timezone == zone.key:
            return
        entries = (
            {"media_buy_id": id, "principal": each.buyer}
            for id, each in ledger.reservations.items()
            if each.kind == "order" and any(span.last >= today - 2 * DAY for span in each.spans)
        )
        async for some in directory.buys_of(self._server.store_for, entries):
            for _, buy in some:
                order = ledger.reservations[buy.media_buy_id]
                order.packages = demand.spans_of(buy, product_id, order.packages, zone, today)
        ledger.timezone = zone.key

    async def _reserve(
        self,
        shared: Documents,
        id: str,
        before: Buy | None,
        after: Buy,
        blank: Reservation,
        held: Holds,
    ) -> Holds:
        catalogue, touched = await self._catalogue.current(), demand.products_touched(before, after)
        ledgers = dict(zip(touched, await _read_ledgers(shared, touched), strict=True))
        uncounted = (id for id, each in ledgers.items() if not (each and each.is_counted))
        if newly_limited := [id for id in uncounted if capacity_in(catalogue, id)]:
            # This changes what was just read, so the commit fails and the request runs again.
            ledgers |= await self.ledgers(newly_limited)
        zone, today, wanted = catalogue.publisher.zone, catalogue.today, {}
        for product_id, ledger in ledgers.items():
            if ledger is None and blank.kind == "order":
                continue
            if ledger:
                await self.follow_zone(product_id, ledger, catalogue)
            if ledger and (order := ledger.reservations.get(after.media_buy_id)):
                booked = order.packages
            else:
                booked = demand.spread_evenly(before, product_id, zone) if before else {}
            spans = demand.spans_of(after, product_id, booked, zone, today)
            if before and blank.kind == "hold":
                # A new package gets its id on approval, and by then another may have this one.
                spans = {n if n in booked else f"{id} {n}": each for n, each in spans.items()}
            wanted[product_id] = reservation = msgspec.structs.replace(
                blank, packages=spans, unchanged=demand.unchanged(before, after) if before else []
            )
            if ledger is None:
                continue
            if capacity := capacity_in(catalogue, product_id):
                _require_known_size(before, after, product_id, capacity)
                ledger.require_room(product_id, capacity, id, reservation, today)
            elif product_id not in catalogue.entries:
                ledger.require_no_more(product_id, id, reservation, held.get(product_id), today)
            if blank.kind == "order":
                ledger.book(id, reservation, demand.canceled(after))
            else:
                ledger.reservations[id] = reservation
            if blank.kind == "order" and after.has_ended:
                ledger.release_changes_of(id)
            await save_ledger(shared, product_id, ledger)
        return wanted

    async def _counted(self, product_ids: list[str]) -> dict[str, Ledger]:
        read = await _read_ledgers(self._server.shared, product_ids)
        pairs = zip(product_ids, read, strict=True)
        return {id: ledger for id, ledger in pairs if ledger and ledger.is_counted}

    async def _count(self, catalogue: Catalogue) -> None:
        """Gives each product that is newly limited a ledger, with the orders that it has.

        The ledgers are made first. So an order that this reading misses writes itself in.
        """
        limited = [id for id in catalogue.entries if capacity_in(catalogue, id)]
        counted = await self._counted(limited)
        found: dict[str, Holds] = {id: {} for id in limited if id not in counted}
        await self._merge(found, is_counted=False)
        async for id, stored in self._server.shared.items(_HOLDS):
            for product_id, hold in msgspec.convert(stored, Holds).items():
                found.get(product_id, {})[id] = hold
        async for buyer, buy in self._recent_buys():
            for product_id in found.keys() & {each.product_id or "" for each in buy.packages}:
                spans = demand.spread_evenly(buy, product_id, catalogue.publisher.zone)
                found[product_id][buy.media_buy_id] = Reservation("order", spans, buyer)
        await self._merge(found, is_counted=True)

    async def _recent_buys(self) -> AsyncIterator[tuple[str, Buy]]:
        """Each with its buyer. One that is settled, and too old for a ledger to keep, is unread."""
        server, oldest = self._server, str(_oldest_kept() - DAY)
        entries = server.shared.each(buys.OWNERS)
        recent = [entry async for entry in entries if entry.get("end_time", oldest) >= oldest]
        async for some in directory.buys_of(server.store_for, recent):
            for each in some:
                yield each

    async def _merge(self, found: dict[str, Holds], *, is_counted: bool) -> None:
        waiting = list(found)
        while some := waiting[-_LEDGERS_AT_ONCE:]:
            try:
                async with self._server.transaction() as work:
                    read = await _read_ledgers(work.shared, some)
                    for product_id, ledger in zip(some, read, strict=True):
                        if ledger is None or (is_counted and not ledger.is_counted):
                            newer = ledger.reservations if ledger else {}
                            merged = Ledger(found[product_id] | newer, is_counted)
                            await save_ledger(work.shared, product_id, merged)
            except DocumentChanged:
                continue
            del waiting[-_LEDGERS_AT_ONCE:]


def _require_known_size(before: Buy | None, buy: Buy, product_id: str, capacity: Capacity) -> None:
    """Without a goal, a price for each click would take every impression for any budget."""
    exempt = {each.package_id for each in before.packages if not each.impressions} if before else ()
    for package in (each for each in buy.open_packages if each.package_id not in exempt):
        by_result = package.terms.price["pricing_model"] in _CHARGED_BY_RESULT
        is_shared = package.product_id == product_id and not capacity.exclusive
        if is_shared and by_result and not package.impressions:
            message = f"{product_id} has limited stock: give its package a goal in impressions"
            raise AdcpError("INVALID_REQUEST", message, field="packages")
