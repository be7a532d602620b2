"""`reporting_webhook`: a report for each day or month that a buy runs, and one at its end."""

import logging
from collections.abc import Iterator
from datetime import date, timedelta
from zoneinfo import ZoneInfo

import msgspec

from adcp_http import AdcpError, AuthInfo, Context, DocumentChanged, JobContext, Json
from adcp_http.seller import clock, refusals
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.delivery import periods
from adcp_http.seller.delivery.figures import BuyContext
from adcp_http.seller.delivery.reports import Delivery, Report
from adcp_http.seller.delivery.spend import PackageDelivery, within
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import Buy

log = logging.getLogger(__name__)

CHECK_EVERY_SECONDS = 3600

_SUBSCRIPTIONS = "reporting_webhooks"
_FIELD = "reporting_webhook"
_MOST_BYTES = 16 * 1024
_DELAY_DAYS = 1
"""How long after a period its figures are promised, in each product's `expected_delay_minutes`."""
_ADJUSTED_FOR_DAYS = 62
_MOST_AT_ONCE = 40


class Subscription(msgspec.Struct, omit_defaults=True):
    config: Json
    since: date
    """The first day that has had no report."""
    sequence_number: int = 0
    sent: dict[str, tuple[date, date, str]] = {}
    """Recent reports by their first day: that, the day after, and a digest of their figures."""
    has_ended: bool = False


def check(request: Json, buy: Buy, on_sale: CatalogueView, ctx: Context) -> None:
    """Refuses a registration that could not be honoured, before the request waits or books."""
    if (config := request.get(_FIELD)) is None:
        return
    refusals.require_at_most(_MOST_BYTES, config, "A reporting webhook", field=_FIELD)
    ctx.check_webhook(config, field=f"{_FIELD}.url")
    if config["reporting_frequency"] not in periods.FREQUENCIES:
        message = f"This seller reports {' or '.join(periods.FREQUENCIES)}"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{_FIELD}.reporting_frequency")
    available = {"impressions", "spend", "clicks"}
    for package in buy.packages:
        if product := on_sale.get(package.product_id or ""):
            available.update(product["reporting_capabilities"]["available_metrics"])
    if not available.issuperset(config.get("requested_metrics", ())):
        message = f"The metrics of this media buy are: {', '.join(sorted(available))}"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"{_FIELD}.requested_metrics")


async def subscribe(request: Json, buy: Buy, on_sale: CatalogueView, ctx: Context) -> None:
    """A new registration takes the place of the buy's last, and goes on where that stopped."""
    if (config := request.get(_FIELD)) is None:
        return
    if stored := await ctx.store.get(_SUBSCRIPTIONS, buy.media_buy_id):
        subscription = msgspec.convert(stored | {"config": config}, Subscription)
    else:
        today = on_sale.catalogue.today
        subscription = Subscription(config, periods.around(today, config["reporting_frequency"])[0])
    stored = msgspec.to_builtins(subscription)
    await ctx.store.put(_SUBSCRIPTIONS, buy.media_buy_id, stored, sandbox=buy.sandbox)


class Reporter:
    def __init__(self, delivery: Delivery, catalogue: LiveCatalogue) -> None:
        self._delivery = delivery
        self._catalogue = catalogue

    async def send_delivery_reports(self, ctx: JobContext) -> None:
        zone, failures = (await self._catalogue.current()).publisher.zone, 0
        async for principal, id, _ in ctx.each(_SUBSCRIPTIONS):
            try:
                await self._report_on(principal, id, zone, ctx)
            except DocumentChanged:
                continue  # The next run makes up for it.
            except Exception:
                log.exception("The delivery report for %s could not be made", id)
                failures += 1
        if failures:
            raise RuntimeError(f"{failures} delivery reports could not be made")

    async def _report_on(self, principal: str, id: str, zone: ZoneInfo, ctx: JobContext) -> None:
        """The reports and the note of them land together, so each is queued once."""
        async with ctx.transaction() as work:
            store = work.store_for(principal)
            stored, buy = await store.get(_SUBSCRIPTIONS, id), await buys.read(store, id)
            if not (stored and buy):
                await store.delete(_SUBSCRIPTIONS, id)
                return
            own = BuyContext(AuthInfo(principal), buy.account_id, store, work.shared)
            packages = await self._delivery.of(buy, own)
            schedule = _Schedule(msgspec.convert(stored, Subscription), buy, packages, zone)
            for payload in schedule.due():
                if not await work.send_webhook(stored["config"], payload, principal=principal):
                    break
            if schedule.is_done:
                await store.delete(_SUBSCRIPTIONS, id)
            elif schedule.state != msgspec.convert(stored, Subscription):
                await store.put(_SUBSCRIPTIONS, id, msgspec.to_builtins(schedule.state))


class _Schedule:
    """What one subscription is owed. `state` moves on only as each payload is taken and passed."""

    def __init__(
        self, state: Subscription, buy: Buy, packages: list[PackageDelivery], zone: ZoneInfo
    ) -> None:
        self.state = state
        self._buy, self._packages, self._zone = buy, packages, zone
        self._today = clock.today(zone)
        self._days_run = sorted({day for each in packages for day in each.days_run})

    @property
    def is_done(self) -> bool:
        return self.state.has_ended and not self.state.sent

    def due(self) -> Iterator[Json]:
        state = self.state
        for key, (first, after, digest) in list(state.sent.items()):
            if (self._today - after).days > _ADJUSTED_FOR_DAYS:
                del state.sent[key]
            elif self._digest(first, after) != digest:
                yield from self._send("adjusted", first, after)
        for _ in range(_MOST_AT_ONCE):
            if not (period := self._next_period(state.since)):
                break
            first, after = period
            is_late = (self._today - after).days >= _DELAY_DAYS
            if not (is_late or (self._today >= after and self._has_figures(first, after))):
                return
            yield from self._send("scheduled" if self._has_figures(*period) else "delayed", *period)
            state.since = after
        else:
            return
        if self._buy.has_ended and not state.has_ended:
            yield from self._send("final", None, None)
            state.has_ended = True

    def _next_period(self, since: date) -> tuple[date, date] | None:
        """The next in which the buy ran. Its last is cut short where the buy has ended."""
        day = next((day for day in self._days_run if day >= since.isoformat()), None)
        if day is None:
            return None
        frequency = self.state.config["reporting_frequency"]
        first, after = periods.around(date.fromisoformat(day), frequency)
        if self._buy.has_ended:
            after = min(after, date.fromisoformat(self._days_run[-1]) + timedelta(1))
        return max(first, since), after

    def _has_figures(self, first: date, after: date) -> bool:
        """Whether they reach the period's last day of running, or are final without it.

        So must those of each package whose spend rests on them.
        """
        days = first.isoformat(), after.isoformat()
        for each in self._packages:
            ran = [day for day in each.days_run if days[0] <= day < days[1] and not each.has_fee]
            if ran and not (within(each.rows, ran[-1], days[1]) or each.finalized_at(*days)):
                return False
        last = max(day for day in self._days_run if day < days[1])
        return any(within(each.rows, last, days[1]) for each in self._packages) or all(
            each.finalized_at(*days) for each in self._packages
        )

    def _digest(self, first: date, after: date) -> str:
        days = first.isoformat(), after.isoformat()
        shown = [
            (
                [(row.date, row.given) for row in within(each.charged, *days)],
                each.finalized_at(*days),
            )
            for each in self._packages
            if within(each.charged, *days) or any(days[0] <= d < days[1] for d in each.days_run)
        ]
        return fingerprint(shown)[:16]

    def _send(self, kind: str, first: date | None, after: date | None) -> Iterator[Json]:
        state, buy = self.state, self._buy
        report = Report(self._zone, first, after, state.config.get("requested_metrics", ()))
        row, number = report.of_buy(buy, self._packages), state.sequence_number + 1
        result = {
            "notification_type": kind,
            "sequence_number": number,
            "reporting_period": report.period([buy]),
            "currency": buy.currency,
            "media_buy_deliveries": [row],
            **({"sandbox": True} if buy.sandbox else {}),
        }
        if kind == "adjusted":
            row["is_adjusted"] = True
        if kind == "delayed":
            row["status"] = "reporting_delayed"
            result |= {"partial_data": True, "unavailable_count": 1}
        if kind != "final" and not state.has_ended:
            result["next_expected_at"] = self._next_expected(max(state.since, after or state.since))
        yield {
            "operation_id": f"delivery_{buy.media_buy_id}",
            "task_id": f"delivery_{buy.media_buy_id}_{number}",
            "task_type": "media_buy_delivery",
            "status": "completed",
            "result": result,
        }
        state.sequence_number = number
        if first and after:
            state.sent[first.isoformat()] = first, after, self._digest(first, after)

    def _next_expected(self, since: date) -> str:
        period = self._next_period(since)
        if period is None and self._buy.has_ended:
            return clock.now()
        _, after = period or periods.around(self._today, self.state.config["reporting_frequency"])
        return max(clock.now(), clock.start_of(after + timedelta(_DELAY_DAYS), self._zone))
