"""Orders as CSV for the ad server: a row for each package, with what may run in it."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any
from zoneinfo import ZoneInfo

from adcp_http import Json, to_decimal
from adcp_http.seller import clock, spreadsheets
from adcp_http.seller.agent import Seller
from adcp_http.seller.media_buys import orders

COLUMNS = (
    "media_buy_id", "package_id", "revision", "name", "advertiser", "buyer", "billed_to",
    "payment_terms", "po_number", "status", "product_id", "start", "end", "timezone",
    "pricing_model", "price", "time_unit", "fee", "currency", "budget", "daily_budget_cap",
    "buy_daily_budget_cap", "impressions", "pacing", "targeting", "optimization_goals",
    "creative_ids", "creatives", "properties", "collections",
)  # fmt: skip
_AMOUNTS = ("price", "fee", "budget", "daily_budget_cap", "buy_daily_budget_cap", "impressions")


async def as_csv(
    seller: Seller, statuses: Sequence[str] = orders.OPEN, *, buyer: str | None = None
) -> AsyncIterator[str]:
    """The file, a line at a time."""
    zone = (await seller.catalogue.current()).publisher.zone
    yield spreadsheets.BOM + spreadsheets.line(COLUMNS)
    async for order in orders.orders(seller, statuses, buyer=buyer):
        for row in _rows(order, zone):
            yield spreadsheets.line([_cell(name, row.get(name)) for name in COLUMNS])


def _rows(order: Json, zone: ZoneInfo) -> Iterator[Json]:
    # A package that has ended keeps its approvals, whatever becomes of the content.
    creatives = {c["creative_id"]: c for c in order["creatives"] if c["status"] == "approved"}
    of_buy = {name: value for name, value in order.items() if name != "daily_budget_cap"}
    for package in order["packages"]:
        approved = [
            each | {"assets": creatives[id].get("assets")}
            for each in package.get("creative_assignments") or ()
            if (id := each["creative_id"]) in creatives
            and package["approvals"][id]["approval_status"] == "approved"
        ]
        yield {
            **of_buy,
            **package,
            "advertiser": (order.get("brand") or {}).get("domain"),
            "status": _status(order, package),
            "start": f"{clock.local(package['start_time'], zone):%Y-%m-%d %H:%M:%S}",
            "end": f"{clock.local(package['end_time'], zone):%Y-%m-%d %H:%M:%S}",
            "timezone": zone.key,
            "buy_daily_budget_cap": order.get("daily_budget_cap"),
            "targeting": package.get("targeting_overlay"),
            "creative_ids": " ".join(each["creative_id"] for each in approved),
            "creatives": approved,
            **{name: " ".join(package.get(name, ())) for name in ("properties", "collections")},
        }


def _status(order: Json, package: Json) -> str:
    if package.get("canceled"):
        return "canceled"
    # A buy that is paused before its start keeps its status, and must not be started.
    is_paused = package.get("paused") or order["paused"] or "publisher_pause" in order
    return "paused" if is_paused and order["status"] in orders.OPEN else order["status"]


def _cell(name: str, value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False) if value else None
    return to_decimal(value) if name in _AMOUNTS and value is not None else value
