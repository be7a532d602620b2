"""One product's stock: who has which of its days, and whether one more order fits."""

import math
from collections.abc import Iterable, Iterator
from datetime import date
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from adcp_http import AdcpError
from adcp_http.seller import clock
from adcp_http.seller.catalogue.file import Product
from adcp_http.seller.stock.spans import (
    DAY,
    LAST_DAY,
    Span,
    bookable,
    excess,
    in_words,
    runs,
    summed,
    within,
)

WHOLE_DAY = -1.0
"""The amount of a span that takes all of its days' impressions, however many there are."""

_RUNS_NAMED = 5


class Reservation(Struct, omit_defaults=True):
    kind: Literal["order", "hold", "block"]
    packages: dict[str, list[Span]]
    """Impressions a day, by package id."""
    buyer: str | None = None
    media_buy_id: str | None = None
    """For a hold, the buy that it would change."""
    expires_at: str | None = None
    note: str | None = None
    unchanged: list[str] = []
    """For a hold, the packages that it would leave as they are, and so holds nothing for."""

    @property
    def spans(self) -> list[Span]:
        return self.spans_of(self.packages)

    @property
    def changed(self) -> set[str]:
        return self.packages.keys() - self.unchanged

    def spans_of(self, package_ids: Iterable[str]) -> list[Span]:
        return [span for id in package_ids for span in self.packages.get(id, ())]

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now()


class Capacity(Struct, frozen=True):
    """What a product has on each day. An exclusive one goes to one package, whatever its size."""

    exclusive: bool
    impressions: int | None

    @classmethod
    def of(cls, product: Product | None) -> "Capacity | None":
        if product is None or not (product.exclusive or product.daily_impressions):
            return None
        return cls(product.exclusive, product.daily_impressions)

    @property
    def whole(self) -> int:
        return self.impressions or 1

    def taken_by(self, spans: Iterable[Span]) -> list[Span]:
        return [
            span._replace(amount=self.whole) if self.exclusive or span.amount < 0 else span
            for span in spans
        ]


class Ledger(Struct):
    reservations: dict[str, Reservation] = {}
    """By the id of a buy, a task or a block."""
    is_counted: bool = False
    """Whether it has the orders that were made before the product had a limit."""
    timezone: str | None = None
    """The one whose days its orders have. Unknown until an order or a block is written."""

    def left(
        self,
        capacity: Capacity,
        first: date,
        last: date,
        *,
        but: str = "",
        changing: set[str] | None = None,
    ) -> list[Span]:
        """What nobody has, `but` this buy. Days with nothing left are left out.

        If it is `changing` some packages, what is held for its other packages is not its to take.
        """
        taken = within(self._taken(capacity, but, changing), first, last)
        return excess([Span(first, last, capacity.whole)], taken)

    def require_room(
        self, product_id: str, capacity: Capacity, id: str, wanted: Reservation, today: date
    ) -> None:
        """A buy may always keep what it has, even if the product has since been made smaller."""
        own_id = wanted.media_buy_id or id
        own = self.reservations[own_id].spans if own_id in self.reservations else []
        left = self.left(capacity, today, LAST_DAY, but=own_id, changing=wanted.changed)
        asked = within(wanted.spans, today, LAST_DAY)
        short = _beyond(capacity.taken_by(asked), left, capacity.taken_by(own))
        if short:
            need = max(span.amount for span in capacity.taken_by(asked))
            raise _unavailable(product_id, capacity, short, left, need)
        if capacity.exclusive and capacity.impressions:
            whole = [Span(today, LAST_DAY, capacity.impressions)]
            if too_many := _beyond(asked, whole, own):
                raise _unavailable(product_id, capacity, too_many, left, float("inf"))

    def require_no_more(
        self, product_id: str, id: str, wanted: Reservation, held: Reservation | None, today: date
    ) -> None:
        """For a product that is off sale, whose limit went with its entry.

        What the buy has, or `held`, did fit. So as much fits on a day that nobody else has.
        """
        own_id = wanted.media_buy_id or id
        had = [each.spans if each else [] for each in (self.reservations.get(own_id), held)]
        most = max((span.amount for spans in had for span in summed(spans)), default=0)
        known = Capacity(False, max(math.ceil(round(most, 3)), 1))
        left = self.left(Capacity(True, known.whole), today, LAST_DAY, but=own_id)
        booked, promised = map(known.taken_by, had)
        asked = known.taken_by(within(wanted.spans, today, LAST_DAY))
        if short := _beyond(asked, left, [*booked, *excess(promised, booked)]):
            full = runs(short)[:_RUNS_NAMED]
            message = f"{product_id} is off sale, so no more of it can be had on {in_words(full)}"
            details = {"unavailable": _as_json(full)}
            raise AdcpError("PRODUCT_UNAVAILABLE", message, field="packages", details=details)

    def book(self, media_buy_id: str, order: Reservation, canceled: Iterable[str]) -> None:
        """No change that waits can bring a `canceled` package back, so none holds stock for it."""
        self.reservations[media_buy_id] = replace(order, unchanged=[])
        for package_id in canceled:
            for each in self.reservations.values():
                if each.media_buy_id == media_buy_id:
                    each.packages.pop(package_id, None)

    def release_changes_of(self, media_buy_id: str) -> None:
        for id, each in self.reservations.items():
            if each.media_buy_id == media_buy_id:
                self.reservations[id] = Reservation("hold", {})

    def forget_before(self, day: date) -> None:
        if self.is_counted:  # Until then, an empty one says that the buy has been seen to.
            self.reservations = {
                id: each
                for id, each in self.reservations.items()
                if not each.has_expired and any(span.last >= day for span in each.spans)
            }

    def _taken(self, capacity: Capacity, but: str, changing: set[str] | None) -> Iterator[Span]:
        for id, each in self.reservations.items():
            if id == but or each.has_expired:
                continue
            if each.media_buy_id is None:
                yield from capacity.taken_by(each.spans)
            elif each.media_buy_id != but or (changing and changing.isdisjoint(each.changed)):
                order = self.reservations.get(each.media_buy_id, Reservation("order", {}))
                asked, booked = each.spans_of(each.changed), order.spans_of(each.changed)
                yield from excess(capacity.taken_by(asked), capacity.taken_by(booked))


def _beyond(asked: list[Span], left: list[Span], own: list[Span]) -> list[Span]:
    """What is asked above both of the others."""
    return excess(asked, [*left, *excess(own, left)])


def _unavailable(
    product_id: str, capacity: Capacity, short: list[Span], left: list[Span], need: float
) -> AdcpError:
    full = runs(short)[:_RUNS_NAMED]
    roomy = runs(span for span in left if span.amount >= need)
    free = [run for run in roomy if run[1] >= full[0][0] - DAY][:_RUNS_NAMED]
    message = f"{product_id} is taken on {in_words(full)}"
    if capacity.impressions:
        there = within(left, short[0].first, short[0].first)
        count = bookable(there[0].amount) if there else 0
        message = (
            f"{product_id} has too few impressions on {in_words(full)}: "
            f"{count:,} are left on {short[0].first}"
        )
    advice = f"Free: {in_words(free)}" if free else "Order fewer impressions a day"
    details = {"unavailable": _as_json(full), "available": _as_json(free)}
    return AdcpError(
        "PRODUCT_UNAVAILABLE", f"{message}. {advice}", field="packages", details=details
    )


def _as_json(days: list[tuple[date, date]]) -> list[dict[str, str]]:
    return [
        {"start_date": str(first)} | ({} if last == LAST_DAY else {"end_date": str(last)})
        for first, last in days
    ]
