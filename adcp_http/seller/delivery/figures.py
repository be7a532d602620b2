"""Delivery figures: where they come from, how they are stored and how they add up."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import to_builtins

from adcp_http import AuthInfo, Documents, Json, to_decimal
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.records import Record

COUNTS = ("impressions", "spend", "clicks", "views", "completed_views", "conversions")

_RECORDED = "delivery"


class Figures(Record, kw_only=True):
    """What one package delivered on one day. AdCP's metrics are in `given`, the spend unrounded."""

    package_id: str
    date: str
    finalized_at: str | None = None
    final_budget: int | float | None = None
    """The budget when it became final, so that a later raise does not change what it cost."""
    measurement_window: str | None = None


class AdServer(Protocol):
    async def delivery(self, buy: Json, ctx: Any) -> list[Json]:
        """One row for each package and day on which the buy has run.

        A row has `package_id`, `date` (as "2027-01-31", in the publisher's time zone),
        `impressions` and `spend`. It may have AdCP's other delivery metrics, and `finalized_at`
        once it is fit to bill. `ctx` is the buyer's `Context`, or outside a call a `BuyContext`.
        """


@dataclass(frozen=True)
class BuyContext:
    """Stands in for a call's `ctx` while an invoice or a scheduled report is made."""

    auth_info: AuthInfo
    account_id: str | None
    store: Documents
    shared: Documents


async def counted_by(ad_server: AdServer, buy: Buy, ctx: Any) -> list[Figures]:
    rows = await ad_server.delivery(buy.to_json(), ctx)
    # An ad server's dates may be objects, and its metrics any kind of number.
    dated = (row | to_builtins({n: row.get(n) for n in ("date", "finalized_at")}) for row in rows)
    return sorted(map(Figures.from_json, dated), key=lambda row: row.date)


async def read_ahead(store: Documents, buys: Iterable[Buy]) -> None:
    await store.read_ahead(_RECORDED, [buy.media_buy_id for buy in buys])


async def recorded(store: Documents, buy: Buy) -> list[Figures]:
    """What the publisher has recorded or a test has simulated, by date."""
    stored = await store.get(_RECORDED, buy.media_buy_id) or ()
    return with_finality(sorted(map(Figures.from_json, stored), key=lambda row: row.date))


def with_finality(rows: list[Figures]) -> list[Figures]:
    """A final day makes its package's earlier days final too."""
    closing: dict[str, Figures] = {}
    for row in reversed(rows):
        if row.finalized_at:
            closing[row.package_id] = row
        elif later := closing.get(row.package_id):
            row.finalized_at, row.final_budget = later.finalized_at, later.final_budget
    return rows


async def replace(store: Documents, buy: Buy, rows: Iterable[Figures]) -> None:
    stored = [row.to_json() for row in rows]
    await store.put(_RECORDED, buy.media_buy_id, stored, sandbox=buy.sandbox)


def by_package(rows: Iterable[Figures]) -> defaultdict[str, list[Figures]]:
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
            if name == "spend":
                metrics[name] += to_decimal(value)
            elif name in COUNTS:
                metrics[name] = round(metrics.get(name, 0) + value, 6)
            else:
                metrics[name] = value
    return metrics | {"spend": float(metrics["spend"])}
