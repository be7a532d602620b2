"""Where delivery figures come from."""

from typing import Protocol

from adcp_http import Context, Documents, Json

_RECORDED = "delivery"
_CHARGED_PER = {"cpm": ("impressions", 1000), "cpc": ("clicks", 1), "cpcv": ("completed_views", 1)}


class AdServer(Protocol):
    async def delivery(self, buy: Json, ctx: Context) -> list[Json]:
        """One row for each package and day on which the buy has run.

        A row has `package_id`, `date` (as "2027-01-31", in UTC), `impressions` and `spend`. It may
        have AdCP's other delivery metrics, and `finalized_at` once the figures are fit to bill.
        """


class RecordedDelivery:
    """The figures that the publisher has recorded, or that a sandbox test has simulated."""

    async def delivery(self, buy: Json, ctx: Context) -> list[Json]:
        return await recorded(ctx.store, buy)


async def recorded(store: Documents, buy: Json) -> list[Json]:
    return await store.get(_RECORDED, buy["media_buy_id"]) or []


async def record(store: Documents, buy: Json, row: Json) -> None:
    """Sets one package's figures for one day, in place of any that were recorded."""
    slot = row["date"], row["package_id"]
    others = [r for r in await recorded(store, buy) if (r["date"], r["package_id"]) != slot]
    await replace(store, buy, [*others, row])


async def replace(store: Documents, buy: Json, rows: list[Json]) -> None:
    await store.put(_RECORDED, buy["media_buy_id"], rows, sandbox=buy["sandbox"])


def spend_at_fixed_price(package: Json, row: Json) -> float | None:
    """What the row costs, or None where only the ad server can know."""
    price = package["terms"]["price"]
    metric, per = _CHARGED_PER.get(price["pricing_model"], (None, 1))
    if "fixed_price" not in price or metric not in row:
        return None
    return float(round(price["fixed_price"] * row[metric] / per, 6))
