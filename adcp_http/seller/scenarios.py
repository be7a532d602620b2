"""The test controller's scenarios that force statuses and simulate delivery."""

from adcp_http import MEDIA_BUY, AdcpError, Context, Json
from adcp_http.seller import ad_server, assignments, buys, clock, delivery, library
from adcp_http.seller.changes import cancellation

_LATEST_STANDS = ("viewability", "vendor_metric_values", "measurement_window")


async def force_media_buy_status(params: Json, ctx: Context) -> Json:
    buy, status = await buys.require(ctx, params["media_buy_id"]), params["status"]
    states = MEDIA_BUY.move(buy, status)
    if states["previous_state"] != status:
        buy["paused"] = status == "paused"
        if status == "canceled":
            buy["cancellation"] = cancellation("seller", None)
        if "rejection_reason" in params:
            buy["rejection_reason"] = params["rejection_reason"]
        buys.record(buy, status, clock.now())
        await buys.save(ctx.store, buy)
    return states


async def force_creative_status(params: Json, ctx: Context) -> Json:
    key = assignments.key_of(ctx, params["creative_id"])
    return await library.review(ctx.store, key, params["status"], params.get("rejection_reason"))


async def simulate_delivery(params: Json, ctx: Context) -> Json:
    """Adds to today's figures of the buy's first package."""
    buy = await _with_packages(ctx, params)
    added = {name: params[name] for name in (*delivery.COUNTS, *_LATEST_STANDS) if name in params}
    if "reported_spend" in params:
        added["spend"] = params["reported_spend"]["amount"]
    ctx.require_valid(added, "core/delivery-metrics.json")
    row = added | {"package_id": buys.open_packages(buy)[0]["package_id"], "date": _today()}
    if params.get("is_final"):
        row["finalized_at"] = clock.in_utc(str(params.get("finalized_at", "asap")), "finalized_at")
    rows = [*await ad_server.recorded(ctx.store, buy), row]
    await ad_server.replace(ctx.store, buy, rows)
    return {"simulated": added, "cumulative": delivery.total(rows)}


async def simulate_budget_spend(params: Json, ctx: Context) -> Json:
    """Sets what each package has spent, as a share of its budget."""
    buy, share = await _with_packages(ctx, params), params["spend_percentage"] / 100
    rows = [row | {"spend": 0} for row in await ad_server.recorded(ctx.store, buy)] + [
        {"package_id": each["package_id"], "date": _today(), "spend": each["budget"] * share}
        for each in buys.open_packages(buy)
    ]
    await ad_server.replace(ctx.store, buy, rows)
    spend, budget = delivery.total(rows)["spend"], buys.total_budget(buy)
    return {
        "simulated": {
            "spend_percentage": params["spend_percentage"],
            "computed_spend": {"amount": spend, "currency": buy["currency"]},
            "budget": {"amount": budget, "currency": buy["currency"]},
        }
    }


async def _with_packages(ctx: Context, params: Json) -> Json:
    if "media_buy_id" not in params:
        raise AdcpError("INVALID_REQUEST", "Budgets here belong to buys: send media_buy_id")
    buy = await buys.require(ctx, params["media_buy_id"])
    if not buys.open_packages(buy):
        raise AdcpError("INVALID_STATE", "The media buy has no package that could deliver")
    return buy


def _today() -> str:
    return clock.now()[:10]
