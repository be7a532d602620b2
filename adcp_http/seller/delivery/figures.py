"""Delivery figures: where they come from, how they are stored and how they add up."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from msgspec import to_builtins

from adcp_http import Context, Documents, Json
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.records import Record

COUNTS = ("impressions", "spend", "clicks", "views", "completed_views", "conversions")

_RECORDED = "delivery"
_CHARGED_PER = {"cpm": ("impressions", 1000), "cpc": ("clicks", 1), "cpcv": ("completed_views", 1)}


class Figures(Record, kw_only=True):
    """What one package delivered on one day. AdCP's metrics are in `given`."""

    package_id: str
    date: str
    finalized_at: str | None = None
    measurement_window: str | None = None


class AdServer(Protocol):
    async def delivery(self, buy: Json, ctx: Context) -> list[Json]:
        """One row for each package and day on which the buy has run.

        A row has `package_id`, `date` (as "2027-01-31", in UTC), `impressions` and `spend`. It may
        have AdCP's other delivery metrics, and `finalized_at` once the figures are fit to bill.
        """


async def counted_by(ad_server: AdServer, buy: Buy, ctx: Context) -> list[Figures]:
    rows = await ad_server.delivery(buy.to_json(), ctx)
    # An ad server's `finalized_at` may be a datetime, and its metrics any kind of number.
    return [
        Figures.from_json(row | {"finalized_at": to_builtins(row.get("finalized_at"))})
        for row in rows
    ]


async def recorded(store: Documents, buy: Buy) -> list[Figures]:
    """The figures that the publisher has recorded, or that a sandbox test has simulated."""
    return list(map(Figures.from_json, await store.get(_RECORDED, buy.media_buy_id) or ()))


async def record(store: Documents, buy: Buy, row: Figures) -> None:
    """Sets one package's figures for one day, in place of any that were recorded."""
    slot = row.date, row.package_id
    others = [each for each in await recorded(store, buy) if (each.date, each.package_id) != slot]
    await replace(store, buy, [*others, row])


async def replace(store: Documents, buy: Buy, rows: list[Figures]) -> None:
    stored = [row.to_json() for row in rows]
    await store.put(_RECORDED, buy.media_buy_id, stored, sandbox=buy.sandbox)


def rows_of(package: Package, rows: list[Figures]) -> list[Figures]:
    return [row for row in rows if row.package_id == package.package_id]


def by_package(rows: list[Figures]) -> defaultdict[str, list[Figures]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.package_id].append(row)
    return groups


def total(rows: Iterable[Figures]) -> Json:
    return add_up(row.given for row in rows)


def add_up(parts: Iterable[Json]) -> Json:
    """Counts add up. Of any other metric, such as viewability, the latest stands."""
    metrics: Json = {"impressions": 0, "spend": 0}
    for part in parts:
        for name, value in part.items():
            metrics[name] = round(metrics.get(name, 0) + value, 6) if name in COUNTS else value
    return metrics


def spend_at_fixed_price(package: Package, metrics: Json) -> float | None:
    """What the metrics cost, or None where only the ad server can know."""
    price = package.terms.price
    metric, per = _CHARGED_PER.get(price["pricing_model"], (None, 1))
    if "fixed_price" not in price or metric not in metrics:
        return None
    return float(round(price["fixed_price"] * metrics[metric] / per, 6))
