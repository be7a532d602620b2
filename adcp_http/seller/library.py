"""The creative library: storing, reviewing and listing an account's creatives."""

from collections.abc import Callable
from typing import Any

from adcp_http import CREATIVE, AdcpError, Context, Documents, Json, paginate, paging
from adcp_http.seller import assignments, buys, clock, formats, views
from adcp_http.seller.assignments import CREATIVES

_CONTENT = (
    "creative_id", "name", "format_id", "format_kind", "format_option_ref", "assets", "tags",
    "provenance",
)  # fmt: skip
_PRIVATE = ("key", "account_id", "sandbox", "provenance")
_FILTERS: dict[str, Callable[[Json, Any], bool]] = {
    "creative_ids": lambda c, ids: c["creative_id"] in ids,
    "statuses": lambda c, statuses: c["status"] in statuses,
    "tags": lambda c, tags: set(tags) <= set(c.get("tags", ())),
    "tags_any": lambda c, tags: bool(set(tags) & set(c.get("tags", ()))),
    "name_contains": lambda c, text: text.casefold() in c["name"].casefold(),
    "format_ids": lambda c, ids: c.get("format_id", {}).get("id") in {i["id"] for i in ids},
    "created_after": lambda c, time: c["created_date"] > clock.in_utc(time, "filters"),
    "created_before": lambda c, time: c["created_date"] < clock.in_utc(time, "filters"),
    "updated_after": lambda c, time: c["updated_date"] > clock.in_utc(time, "filters"),
    "updated_before": lambda c, time: c["updated_date"] < clock.in_utc(time, "filters"),
    "unassigned": lambda c, wanted: wanted != bool(c["uses"]),
    "assigned_to_packages": lambda c, ids: bool(c["uses"].keys() & ids),
    "media_buy_ids": lambda c, ids: any(assignments.buy_id_of(p) in ids for p in c["uses"]),
}
_BY_USE = {"unassigned", "assigned_to_packages", "media_buy_ids"}


async def store(
    ctx: Context, given: Json, options: list[Json], *, in_hand: Json | None = None
) -> tuple[str, Json]:
    """Adds or replaces a creative that fits one of the formats. Returns the action, and it."""
    option = formats.fitting(given, options)
    if option is None:
        raise AdcpError("CREATIVE_REJECTED", formats.why_unfit(given, options), field="creatives")
    content = {name: given[name] for name in _CONTENT if name in given}
    if "v1_format_ref" in option:
        content.setdefault("format_id", option["v1_format_ref"][0])
    old = await ctx.store.get(CREATIVES, assignments.key_of(ctx, given["creative_id"]))
    if old and content == {name: old[name] for name in _CONTENT if name in old}:
        return "unchanged", old
    creative = new_creative(ctx, content)
    if old:
        creative["created_date"] = old["created_date"]
        # What the publisher has turned down goes back to the publisher.
        if old["status"] in ("rejected", "suspended", "pending_review"):
            creative["status"] = "pending_review"
    await save(ctx.store, creative, in_hand)
    return "updated" if old else "created", creative


def new_creative(ctx: Context, content: Json) -> Json:
    return {"status": "approved", **content} | {
        "key": assignments.key_of(ctx, content["creative_id"]),
        "account_id": ctx.account_id,
        "sandbox": ctx.sandbox,
        "created_date": clock.now(),
        "updated_date": clock.now(),
    }


async def save(store: Documents, creative: Json, in_hand: Json | None = None) -> None:
    index = {name: creative[name] for name in ("account_id", "sandbox")}
    await store.put(CREATIVES, creative["key"], creative, index=index, sandbox=creative["sandbox"])
    await assignments.spread(store, creative["key"], creative, in_hand)


async def review(store: Documents, key: str, status: str, reason: str | None) -> Json:
    """Gives a creative the publisher's verdict. Returns its two states."""
    creative = await store.get(CREATIVES, key)
    if creative is None:
        raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative")
    states = CREATIVE.move(creative, status)
    if states["previous_state"] != status:
        creative.pop("rejection_reason", None)
        creative |= {"updated_date": clock.now()} | ({"rejection_reason": reason} if reason else {})
        await save(store, creative)
    return states


async def list_creatives(request: Json, ctx: Context) -> Json:
    wanted, sort = request.get("filters", {}), request.get("sort", {})
    for name in wanted.keys() - _FILTERS.keys():
        message = f"The filters supported are: {', '.join(_FILTERS)}"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"filters.{name[:100]}")
    by = sort.get("field", "created_date")
    found = [each async for each in ctx.store.each(CREATIVES, where=buys.where_visible(ctx))]
    if ctx.sandbox_caller and ctx.account_id:
        found = [each for each in found if each["account_id"] in (ctx.account_id, None)]
    if wanted.keys() & _BY_USE or by == "assignment_count":
        found = [await _with_uses(ctx, each) for each in found]
    found = [c for c in found if all(_FILTERS[name](c, value) for name, value in wanted.items())]
    if "statuses" not in wanted:
        found = [each for each in found if each["status"] != "archived"]
    found.sort(key=lambda each: each[by], reverse=sort.get("direction", "desc") == "desc")

    page = paginate(found, **paging(request))
    return {
        "creatives": [_listed(await _with_uses(ctx, each), request) for each in page],
        "query_summary": {"total_matching": len(found), "returned": len(page)},
        "pagination": page.pagination,
        **views.sandbox_mark(ctx),
    }


async def _with_uses(ctx: Context, creative: Json) -> Json:
    uses = await assignments.uses_of(ctx.store, creative["key"])
    return creative | {"uses": uses, "assignment_count": len(uses)}


def _listed(creative: Json, request: Json) -> Json:
    uses, count = creative.pop("uses"), creative.pop("assignment_count")
    view = {name: value for name, value in creative.items() if name not in _PRIVATE}
    if request.get("include_assignments", True):
        assigned = [{"package_id": id, "assigned_date": date} for id, date in uses.items()]
        view["assignments"] = {"assignment_count": count, "assigned_packages": assigned}
    if request.get("include_snapshot"):
        view["snapshot_unavailable_reason"] = "SNAPSHOT_UNSUPPORTED"
    return view
