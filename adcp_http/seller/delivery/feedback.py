"""`provide_performance_feedback`: kept with the buy, for the publisher to read."""

from adcp_http import AdcpError, Context, Json, new_id
from adcp_http.seller import clock, refusals
from adcp_http.seller.creatives import library
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import Buy

FEEDBACK = "feedback"


async def provide_performance_feedback(request: Json, ctx: Context) -> Json:
    buy = await buys.require(ctx, request["media_buy_id"])
    if "package_id" in request:
        buy.package(request["package_id"], "package_id")
    if "creative_id" in request:
        await _require_creative(request["creative_id"], buy, ctx)
    period, field = request["measurement_period"], "measurement_period"
    if clock.in_utc(period["end"], field) < clock.in_utc(period["start"], field):
        raise AdcpError("INVALID_REQUEST", "The period ends before it starts", field=field)
    feedback = {k: v for k, v in request.items() if k not in ("idempotency_key", "context")}
    refusals.require_at_most(refusals.FEEDBACK_BYTES, feedback, "Feedback", field="ext")
    if "supersedes_feedback_id" in request:
        await _withdraw(str(request["supersedes_feedback_id"]), buy, ctx)
    id, index = new_id("fb"), {"media_buy_id": buy.media_buy_id}
    await ctx.store.put(FEEDBACK, id, feedback, index=index, sandbox=buy.sandbox)
    return {"success": True, "feedback_id": id, "sandbox": buy.sandbox}


async def _require_creative(creative_id: str, buy: Buy, ctx: Context) -> None:
    """One that has been taken off the buy since it ran is still in the account's library."""
    if any(creative_id in package.approvals for package in buy.packages):
        return
    scope = "" if ctx.sandbox_caller else buy.account_id or ""
    if not await library.read(ctx.store, f"{scope}/{creative_id}"):
        raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative", field="creative_id")


async def _withdraw(feedback_id: str, buy: Buy, ctx: Context) -> None:
    earlier = await ctx.store.get(FEEDBACK, feedback_id)
    if not earlier or earlier["media_buy_id"] != buy.media_buy_id:
        message = "This media buy has no such feedback, or it has been replaced already"
        raise AdcpError("REFERENCE_NOT_FOUND", message, field="supersedes_feedback_id")
    await ctx.store.delete(FEEDBACK, feedback_id)
