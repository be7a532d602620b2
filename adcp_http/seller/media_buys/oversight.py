"""What a buyer's governance agent is told of a buy, and which changes it must be asked about."""

import math
from collections.abc import Iterator
from decimal import Decimal
from zoneinfo import ZoneInfo

from adcp_http import Context, Governance, Json, to_decimal
from adcp_http.seller.catalogue.matching import EVERYWHERE, reached
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.media_buys.buys import Buy, Package

TOOLS = (
    "create_media_buy", "update_media_buy", "buy_products", "control_media_buy", "accept_proposal",
)  # fmt: skip
_HOW_IT_RUNS = ("targeting_overlay", "pacing", "optimization_goals", "invoice_recipient")


async def check(
    governance: Governance, ctx: Context, before: Buy | None, buy: Buy, on_sale: CatalogueView
) -> Json | None:
    """Gives the planned delivery, if a governance agent has approved it."""
    if not await governance.applies(ctx, buy.account_id):
        return None
    planned = planned_delivery(buy, on_sale)
    if before is None:
        return planned if await governance.check_purchase(ctx, planned) else None
    if widened := list(_widenings(before, buy)):
        increase = _increase(before, buy, on_sale.catalogue.publisher.zone)
        summary = "; ".join(widened)
        await governance.check_change(
            ctx, planned, account_id=buy.account_id, increase=increase, summary=summary
        )
    return None


def planned_delivery(buy: Buy, on_sale: CatalogueView) -> Json:
    planned: Json = {
        "media_buy_id": buy.media_buy_id,
        "start_time": buy.start_time,
        "end_time": buy.end_time,
        "total_budget": buy.total_budget,
        "currency": buy.currency,
        **{name: buy.given[name] for name in ("daily_budget_cap", "pacing") if name in buy.given},
    }
    products = (on_sale.get(each.product_id or "") or {} for each in buy.open_packages)
    if channels := sorted({name for each in products for name in each.get("channels", ())}):
        planned["channels"] = channels
    countries = {country for each in buy.open_packages for country in _countries(each)}
    if EVERYWHERE not in countries:
        planned["geo"] = {"countries": sorted(countries)}
        regions = [_targeting(each).get("geo_regions") for each in buy.open_packages]
        if all(regions):
            planned["geo"]["regions"] = sorted({name for each in regions for name in each or ()})
    return planned


def _increase(before: Buy, after: Buy, zone: ZoneInfo) -> Decimal:
    """A package that is cancelled after it ran may have spent all, so it pays for no other."""
    pairs = zip(before.packages, after.packages, strict=False)
    ended = (old for old, new in pairs if new.canceled and not old.canceled)
    spent = sum(to_decimal(each.budget) for each in ended if each.days_run(zone))
    return after.budget - before.budget + spent


def _targeting(package: Package) -> Json:
    overlay: Json = package.given.get("targeting_overlay", {})
    return overlay


def _countries(package: Package) -> set[str]:
    overlay = _targeting(package)
    named = [
        place[:2] for name in ("geo_countries", "geo_regions") for place in overlay.get(name, ())
    ]
    return reached(overlay, package.terms.countries or named or [EVERYWHERE])


def _widenings(before: Buy, after: Buy) -> Iterator[str]:
    """Nothing, for a change that only pauses, cancels, reduces or changes creatives."""
    flights = (before.start_time, before.end_time), (after.start_time, after.end_time)
    yield from (f"the buy {how}" for how in _common(before, after, *flights))
    for old, new in zip(before.packages, after.packages, strict=False):
        if not new.canceled:
            how = [*_common(old, new, before.flight_of(old), after.flight_of(new))]
            if new.aims_above(old):
                how.append(f"has its impressions raised to {new.impressions or 'no limit'}")
            for name in ("budget", "bid_price"):
                if (getattr(new, name) or 0) > (getattr(old, name) or 0):
                    how.append(f"has its {name} raised to {getattr(new, name)}")
            if new.listed != old.listed:
                how.append("runs on other properties or collections")
            yield from (f"{new.package_id} {each}" for each in how)
    yield from (f"{each.package_id} is added" for each in after.packages[len(before.packages) :])


def _common(
    old: Buy | Package, new: Buy | Package, was: tuple[str, str], flight: tuple[str, str]
) -> Iterator[str]:
    if old.paused and not new.paused:
        yield "is resumed"
    if flight[0] < was[0] or flight[1] > was[1]:
        yield f"runs from {flight[0]} to {flight[1]}"
    old_cap, cap = (each.given.get("daily_budget_cap", math.inf) for each in (old, new))
    if cap > old_cap:
        yield "has its daily_budget_cap raised"
    yield from (f"has new {n}" for n in _HOW_IT_RUNS if old.given.get(n) != new.given.get(n))
