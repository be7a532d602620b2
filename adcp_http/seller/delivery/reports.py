"""Delivery reports: `get_media_buy_delivery`, and the parts that a reporting webhook shares."""

from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from itertools import groupby, islice
from zoneinfo import ZoneInfo

from adcp_http import AdcpError, Context, Json, round_money, to_decimal
from adcp_http.seller import clock
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.delivery import figures, periods, spend
from adcp_http.seller.delivery.figures import COUNTS, AdServer, BuyContext, Figures, total
from adcp_http.seller.delivery.spend import PackageDelivery, within
from adcp_http.seller.media_buys import views
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.media_buys.packages import LARGEST_BUDGET
from adcp_http.seller.refusals import refuse_unsupported
from adcp_http.seller.visibility import sandbox_mark

_MOST_BYTES = 8 * 1024 * 1024
_MOST_BUYS = 500
_READ_AT_ONCE = 50
_MOST_ROWS = 50_000
_YEARS = range(1000, 9000)

# A metric that is asked for by name comes inside the object that carries it.
_CARRIED_BY = {
    **dict.fromkeys(("quartile_25", "quartile_50", "quartile_75", "quartile_100"), "quartile_data"),
    **dict.fromkeys(
        ("viewable_rate", "viewable_impressions", "measurable_impressions", "viewed_seconds",
         "viewed_seconds_percentiles", "viewed_seconds_histogram"),
        "viewability",
    ),
}  # fmt: skip
_QUALIFIED_BY = {"reach": ("reach_unit", "reach_window"), "frequency": ("reach_unit",)}


class Delivery:
    def __init__(self, ad_server: AdServer | None, catalogue: LiveCatalogue) -> None:
        self.ad_server = ad_server
        self._catalogue = catalogue

    async def of(self, buy: Buy, ctx: Context | BuyContext) -> list[PackageDelivery]:
        """Each package's figures: the ad server's if there is one, else those recorded."""
        if self.ad_server and not buy.sandbox:
            rows = await figures.counted_by(self.ad_server, buy, ctx)
        else:
            rows = await figures.recorded(ctx.store, buy)
        return spend.of_packages(buy, rows, (await self._catalogue.current()).publisher.zone)

    async def get_media_buy_delivery(self, request: Json, ctx: Context) -> Json:
        _check(request)
        publisher = (await self._catalogue.current()).publisher
        page, errors = await views.select(
            request, ctx, lambda buy: buy, limit=_MOST_BUYS, max_bytes=_MOST_BYTES
        )
        if page.cursor:
            message = f"A report covers {_MOST_BUYS} media buys or 8 MiB of them: name fewer"
            raise AdcpError("INVALID_REQUEST", message, field="media_buy_ids")
        if errors and not page.items and "media_buy_ids" in request:
            raise AdcpError.from_list(errors)

        first, after = _date(request, "start_date"), _date(request, "end_date")
        report = Report(publisher.zone, first, after, request.get("requested_metrics", ()))
        rows: list[Json] = []
        room = _MOST_ROWS
        for number, buy in enumerate(page):
            if not number % _READ_AT_ONCE:
                await figures.read_ahead(ctx.store, page.items[number : number + _READ_AT_ONCE])
            packages = await self.of(buy, ctx)
            windows = list(islice(report.windows_of(buy, request), _MOST_ROWS + 1))
            room -= sum(len(each.charged) for each in packages)
            room -= len(windows) * (len(packages) + 1)
            if room < 0 and (rows or windows):
                raise _too_large(has_windows=bool(windows))
            by_day = request.get("include_package_daily_breakdown", False)
            rows.append(report.of_buy(buy, packages, packages_by_day=by_day, windows=windows))
        return {
            "reporting_period": report.period(page),
            **_over_all(rows, publisher.currency, ctx.adcp_version),
            "media_buy_deliveries": rows,
            **({"errors": errors} if errors else {}),
            **sandbox_mark(ctx),
        }

    async def require_budgets_cover_spend(
        self, ctx: Context, buy: Buy, packages: list[Package]
    ) -> None:
        reduced = {package.package_id for package in packages}
        for each in await self.of(buy, ctx) if reduced else ():
            if each.package.package_id not in reduced or each.has_fee:
                continue
            # The new budget must not be what makes the spend fit.
            spent = spend.spend_of(each.priced(each.rows, LARGEST_BUDGET))
            if to_decimal(each.package.budget) < spent:
                amount = f"{round_money(spent, buy.currency)} {buy.currency}"
                message = f"{each.package.package_id} has already spent {amount}"
                raise AdcpError("BUDGET_TOO_LOW", message, field="packages")
            # Or a buyer could run for a month, and cut the budget before the figures are in.
            least = round_money(spent + each.unrecorded_spend, buy.currency)
            if to_decimal(each.package.budget) < least and not buy.sandbox:
                message = (
                    f"{each.package.package_id} may have spent {least} {buy.currency}, with the "
                    "days that have no figures yet: keep that much, or pause or cancel it"
                )
                raise AdcpError("BUDGET_TOO_LOW", message, field="packages")


class Report:
    """Words the figures from one day until before another. Either may be left open."""

    def __init__(
        self, zone: ZoneInfo, first: date | None, after: date | None, metrics: Sequence[str] = ()
    ) -> None:
        self._zone, self._first, self._after, self._metrics = zone, first, after, metrics
        self._days = first.isoformat() if first else "", after.isoformat() if after else None
        self._wanted = {"impressions", "spend", "vendor_metric_values"} | {
            kept
            for name in metrics
            for kept in (_CARRIED_BY.get(name, name), *_QUALIFIED_BY.get(name, ()))
        }

    def period(self, buys: Iterable[Buy]) -> Json:
        start = min([clock.now(), *(buy.start_time for buy in buys)])
        start = clock.start_of(self._first, self._zone) if self._first else start
        end = clock.start_of(self._after, self._zone) if self._after else max(start, clock.now())
        return {"start": min(start, end), "end": end, "timezone": self._zone.key}

    def windows_of(self, buy: Buy, request: Json) -> Iterable[tuple[date, date]]:
        if not (request.get("include_window_breakdown") and "time_granularity" in request):
            return ()
        last = clock.day_of(min(buy.end_time, clock.now()), self._zone)
        first = self._first or clock.day_of(min(buy.start_time, clock.now()), self._zone)
        after = self._after or last + timedelta(1)
        return periods.between(first, after, request["time_granularity"])

    def of_buy(
        self,
        buy: Buy,
        packages: list[PackageDelivery],
        *,
        packages_by_day: bool = False,
        windows: Sequence[tuple[date, date]] = (),
    ) -> Json:
        rows = self._rows(*packages)
        by_package = [self._of_package(each, packages_by_day) for each in packages]
        finalized = [each.get("finalized_at", "") for each in by_package]
        report = {
            "media_buy_id": buy.media_buy_id,
            "status": buy.status,
            "currency": buy.currency,
            "totals": self._total(rows),
            "by_package": by_package,
            "daily_breakdown": self._by_day(rows),
            **_finality(max(finalized, default=None) if all(finalized) else None),
        }
        if windows:
            report["windows"] = [self._window(packages, *days) for days in windows]
        return report

    def _of_package(self, delivery: PackageDelivery, by_day: bool) -> Json:
        package, rows = delivery.package, self._rows(delivery)
        report = self._total(rows) | {
            "package_id": package.package_id,
            "pricing_model": package.terms.price["pricing_model"],
            "rate": rate_of(package, total(rows)),
            "currency": package.terms.price["currency"],
            "paused": bool(package.paused),
            **_finality(delivery.finalized_at(*self._days)),
        }
        if rows and rows[-1].measurement_window is not None:
            report["measurement_window"] = rows[-1].measurement_window
        if by_day:
            report["daily_breakdown"] = self._by_day(rows)
        return report

    def _window(self, packages: list[PackageDelivery], first: date, after: date) -> Json:
        part = Report(self._zone, first, after, self._metrics)
        return {
            "window_start": clock.start_of(first, self._zone),
            "window_end": clock.start_of(after, self._zone),
            "totals": part._total(part._rows(*packages)),
            "by_package": [
                part._total(part._rows(each)) | {"package_id": each.package.package_id}
                for each in packages
            ],
            "is_final": all(each.finalized_at(*part._days) for each in packages),
        }

    def _rows(self, *packages: PackageDelivery) -> list[Figures]:
        rows = [row for each in packages for row in within(each.charged, *self._days)]
        return sorted(rows, key=lambda row: row.date)

    def _total(self, rows: list[Figures]) -> Json:
        metrics = total(rows)
        # Rates and reach do not add up, so they stand only if one package gave them all.
        if len({row.package_id for row in rows}) > 1:
            metrics = _counts(metrics)
        return {k: v for k, v in metrics.items() if not self._metrics or k in self._wanted}

    def _by_day(self, rows: list[Figures]) -> list[Json]:
        days = groupby(rows, key=lambda row: row.date)
        return [{"date": day, **_counts(self._total(list(of_day)))} for day, of_day in days]


def rate_of(package: Package, metrics: Json) -> float:
    """The fixed price, or what an auction came to. Until it has delivered, that is the bid."""
    price = package.terms.price
    metric, per = spend.CHARGED_PER.get(price["pricing_model"], ("", 1))
    if "fixed_price" in price or not metrics.get(metric):
        return float(price.get("fixed_price", package.bid_price or 0))
    return round(float(metrics["spend"]) * per / float(metrics[metric]), 6)


def _check(request: Json) -> None:
    refuse_unsupported(request, ["account_id", "buyer_refs"])  # Those of releases before 3.0.
    first, after = _date(request, "start_date"), _date(request, "end_date")
    if first and after and after <= first:
        message = "start_date must be before end_date, which is the first day left out"
        raise AdcpError("VALIDATION_ERROR", message, field="start_date")
    if "reporting_revision_id" in request:
        message = "This seller keeps no reporting revisions"
        raise AdcpError("REFERENCE_NOT_FOUND", message, field="reporting_revision_id")
    if request.get("time_granularity", "daily") not in periods.FREQUENCIES:
        raise AdcpError(
            "UNSUPPORTED_GRANULARITY",
            f"This seller's windows are {' or '.join(periods.FREQUENCIES)}",
            field="time_granularity",
            details={"supported_granularities": list(periods.FREQUENCIES)},
        )
    demographic = request.get("reporting_dimensions", {}).get("demographic")
    if isinstance(demographic, dict):
        refuse_unsupported(demographic, ["age_ranges"], "reporting_dimensions.demographic.")


def _over_all(rows: list[Json], standard_currency: str, release: str) -> Json:
    """Currencies are never added. Before 3.2 a reply must name one all the same."""
    currencies = list(dict.fromkeys(row["currency"] for row in rows)) or [standard_currency]
    if len(currencies) > 1:
        return {"currency": currencies[0]} if release in ("3.0", "3.1") else {}
    totals = _counts(figures.add_up(row["totals"] for row in rows))
    return {"currency": currencies[0], "aggregated_totals": totals | {"media_buy_count": len(rows)}}


def _too_large(*, has_windows: bool) -> AdcpError:
    message = (
        f"A report on several media buys or in windows reads {_MOST_ROWS:,} figures at most, "
        "one for each package and day or window: name fewer"
    )
    field = "include_window_breakdown" if has_windows else "media_buy_ids"
    return AdcpError("INVALID_REQUEST", message + " days or buys" * has_windows, field=field)


def _counts(metrics: Json) -> Json:
    return {name: metrics[name] for name in COUNTS if name in metrics}


def _finality(moment: str | None) -> Json:
    return {"is_final": True, "finalized_at": moment} if moment else {"is_final": False}


def _date(request: Json, field: str) -> date | None:
    try:
        day = date.fromisoformat(request[field]) if field in request else None
    except ValueError:
        raise AdcpError("VALIDATION_ERROR", "There is no such date", field=field) from None
    if day and day.year not in _YEARS:
        raise AdcpError("VALIDATION_ERROR", "That year is too far away", field=field)
    return day
