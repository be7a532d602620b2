"""Delivery reports, and the buyer's feedback on them."""

from datetime import date
from itertools import groupby

from adcp_http import AdcpError, Context, Json, new_id
from adcp_http.seller import clock, refusals
from adcp_http.seller.delivery import figures
from adcp_http.seller.delivery.figures import COUNTS, AdServer, Figures, total
from adcp_http.seller.media_buys import buys, views
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.visibility import sandbox_mark

FEEDBACK = "feedback"

_MOST_BYTES = 8 * 1024 * 1024
_MOST_BUYS = 500
_MOST_ROWS = 50_000


class Delivery:
    def __init__(self, ad_server: AdServer | None, currency: str) -> None:
        self._ad_server = ad_server
        self._currency = currency

    async def get_media_buy_delivery(self, request: Json, ctx: Context) -> Json:
        first, after_last = _date(request, "start_date"), _date(request, "end_date")
        if first and after_last and after_last <= first:
            message = "end_date is the first day left out, so it must be after start_date"
            raise AdcpError("VALIDATION_ERROR", message, field="end_date")
        if "reporting_revision_id" in request:
            message = "This seller keeps no reporting revisions"
            raise AdcpError("REFERENCE_NOT_FOUND", message, field="reporting_revision_id")
        page, errors = await views.select(
            request, ctx, limit=_MOST_BUYS, cursor=None, max_bytes=_MOST_BYTES
        )
        if page.cursor:
            message = f"A report covers {_MOST_BUYS} media buys or 8 MiB of them: name fewer"
            raise AdcpError("INVALID_REQUEST", message, field="media_buy_ids")
        if errors and not page.items and "media_buy_ids" in request:
            raise AdcpError.from_list(errors)

        reports: list[Json] = []
        rows_read = 0
        for buy in page:
            rows = await self._rows(ctx, buy)
            rows_read += len(rows)
            if reports and rows_read > _MOST_ROWS:
                message = (
                    f"A report on several media buys reads {_MOST_ROWS:,} figures at most, "
                    "one for each package and day that it has run: name fewer"
                )
                raise AdcpError("INVALID_REQUEST", message, field="media_buy_ids")
            rows = [row for row in rows if (first or "") <= row.date < (after_last or "~")]
            reports.append(_report(buy, rows, request))
        totals = figures.add_up(report["totals"] for report in reports)
        start = min([clock.now(), *(buy.start_time for buy in page)])
        start = f"{first}T00:00:00Z" if first else start
        end = f"{after_last}T00:00:00Z" if after_last else max(start, clock.now())
        return {
            "reporting_period": {"start": min(start, end), "end": end},
            "currency": page.items[0].currency if page.items else self._currency,
            "aggregated_totals": _counts(totals) | {"media_buy_count": len(reports)},
            "media_buy_deliveries": reports,
            **({"errors": errors} if errors else {}),
            **sandbox_mark(ctx),
        }

    async def require_budgets_cover_spend(
        self, ctx: Context, buy: Buy, packages: list[Package]
    ) -> None:
        rows = figures.by_package(await self._rows(ctx, buy) if packages else [])
        for package in {each.package_id: each for each in packages}.values():
            spent = total(rows[package.package_id])["spend"]
            if package.budget < spent:
                message = f"{package.package_id} has already spent {spent} {buy.currency}"
                raise AdcpError("BUDGET_TOO_LOW", message, field="packages")

    async def _rows(self, ctx: Context, buy: Buy) -> list[Figures]:
        if self._ad_server and not buy.sandbox:
            rows = await figures.counted_by(self._ad_server, buy, ctx)
        else:
            rows = await figures.recorded(ctx.store, buy)
        return sorted(rows, key=lambda row: row.date)


async def provide_performance_feedback(request: Json, ctx: Context) -> Json:
    buy = await buys.require(ctx, request["media_buy_id"])
    if "package_id" in request:
        buy.package(request["package_id"], "package_id")
    period, field = request["measurement_period"], "measurement_period"
    if clock.in_utc(period["end"], field) < clock.in_utc(period["start"], field):
        raise AdcpError("INVALID_REQUEST", "The period ends before it starts", field=field)
    feedback = {k: v for k, v in request.items() if k not in ("idempotency_key", "context")}
    refusals.require_at_most(refusals.FEEDBACK_BYTES, feedback, "Feedback", field="ext")
    id, index = new_id("fb"), {"media_buy_id": buy.media_buy_id}
    await ctx.store.put(FEEDBACK, id, feedback, index=index, sandbox=buy.sandbox)
    return {"success": True, "feedback_id": id, "sandbox": buy.sandbox}


def _counts(metrics: Json) -> Json:
    return {name: metrics[name] for name in COUNTS if name in metrics}


def _report(buy: Buy, rows: list[Figures], request: Json) -> Json:
    grouped = figures.by_package(rows)
    by_package = [_package_report(each, grouped[each.package_id], request) for each in buy.packages]
    # Rates and reach do not add up, so they are the buy's only if one package gave them all.
    totals = total(rows)
    if len({row.package_id for row in rows}) > 1:
        totals = _counts(totals)
    finalized = [each.get("finalized_at") for each in by_package]
    return {
        "media_buy_id": buy.media_buy_id,
        "status": buy.status,
        "totals": totals,
        "by_package": by_package,
        "daily_breakdown": _by_day(rows),
        **_finality(max(filter(None, finalized), default=None) if all(finalized) else None),
    }


def _package_report(package: Package, rows: list[Figures], request: Json) -> Json:
    price, latest = package.terms.price, rows[-1] if rows else None
    report = total(rows) | {
        "package_id": package.package_id,
        "pricing_model": price["pricing_model"],
        "rate": price.get("fixed_price", package.bid_price or 0),
        "currency": price["currency"],
        "paused": bool(package.paused),
        **_finality(latest.finalized_at if latest else None),
    }
    if latest and latest.measurement_window is not None:
        report["measurement_window"] = latest.measurement_window
    if request.get("include_package_daily_breakdown"):
        report["daily_breakdown"] = _by_day(rows)
    return report


def _by_day(rows: list[Figures]) -> list[Json]:
    days = groupby(rows, key=lambda row: row.date)
    return [{"date": day, **_counts(total(of_day))} for day, of_day in days]


def _finality(moment: str | None) -> Json:
    return {"is_final": True, "finalized_at": moment} if moment else {"is_final": False}


def _date(request: Json, field: str) -> str | None:
    try:
        return date.fromisoformat(request[field]).isoformat() if field in request else None
    except ValueError:
        raise AdcpError("VALIDATION_ERROR", "There is no such date", field=field) from None
