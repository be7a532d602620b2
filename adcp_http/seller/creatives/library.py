"""The creative library: storing, reviewing and listing an account's creatives."""

import asyncio
from collections.abc import Callable
from typing import Any

from adcp_http import CREATIVE, AdcpError, Context, Documents, Json, paginate, paging
from adcp_http.seller import clock, refusals
from adcp_http.seller.catalogue import formats
from adcp_http.seller.creatives import assignments
from adcp_http.seller.creatives.assignments import CREATIVES
from adcp_http.seller.media_buys import buys, views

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
_ALL = "all"
_STATUSES = ("processing", "pending_review", "approved", "suspended", "rejected", "archived")
_MOST_SORTED_BY_USE = 5_000
_BY_USE = {"unassigned", "assigned_to_packages", "media_buy_ids"}


async def store(
    ctx: Context, given: Json, options: list[Json], *, in_hand: Json | None = None
) -> tuple[str, Json]:
    """Adds or replaces a creative that fits one of the formats. Returns the action, and it."""
    option = formats.fitting(given, options)
    if option is None:
        raise AdcpError("CREATIVE_REJECTED", formats.why_unfit(given, options), field="creatives")
    content = {name: given[name] for name in _CONTENT if name in given}
    refusals.require_at_most(refusals.CREATIVE_BYTES, content, "A creative", field="creatives")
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
    await put(store, creative)
    await assignments.spread(store, creative["key"], creative, in_hand)


async def put(store: Documents, creative: Json) -> None:
    index = {name: creative[name] for name in ("account_id", "sandbox")}
    await store.put(
        CREATIVES,
        creative["key"],
        creative,
        index=index,
        sandbox=creative["sandbox"],
        listing={
            "scopes": [_ALL, _account_scope(creative["account_id"])],
            "facets": {"status": creative["status"], "sandbox": creative["sandbox"]},
            "sort": {name: creative[name] for name in ("created_date", "updated_date", "name")},
        },
    )


def _account_scope(account_id: str | None) -> str:
    return f"account {account_id or ''}"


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
    by, descending = sort.get("field", "created_date"), sort.get("direction", "desc") == "desc"
    await ctx.store.backfill(CREATIVES, put)
    statuses = wanted.get("statuses") or [each for each in _STATUSES if each != "archived"]
    account_id = buys.scope_of(ctx)
    scope = _account_scope(account_id) if account_id else _ALL
    where = {"status": statuses} | ({"sandbox": True} if ctx.sandbox and not account_id else {})
    own_or_seeded = (ctx.account_id, None) if ctx.sandbox_caller and ctx.account_id else None

    async def keep(creative: Json) -> bool:
        if own_or_seeded and creative["account_id"] not in own_or_seeded:
            return False
        if wanted.keys() & _BY_USE:
            creative = await _with_uses(ctx, creative)
        return all(_FILTERS[name](creative, value) for name, value in wanted.items())

    async def show(creative: Json) -> Json:
        return _listed(await _with_uses(ctx, creative), request)

    found = await _named(ctx, wanted)
    if found is None and by == "assignment_count":
        found = await _whole_library(ctx, scope)
    if found is not None:
        found = [each for each in found if each["status"] in statuses and await keep(each)]
        if by == "assignment_count":
            found = [await _with_uses(ctx, each) for each in found]
        found.sort(key=lambda each: each[by], reverse=descending)
        page, matched = await paginate(found, **paging(request)).shown(show), len(found)
    else:
        order = "created_date" if by == "status" else by
        page = results = await ctx.store.search(
            CREATIVES,
            scope,
            sort=order,
            descending=descending,
            first_by="status" if by == "status" else None,
            where=where,
            between=_period(wanted, order.removesuffix("_date")),
            keep=keep if own_or_seeded or wanted.keys() - {"statuses"} else None,
            show=show,
            **paging(request),
        )
        matched = results.matched
    summary: Json = {"total_matching": matched, "returned": len(page)}
    if page.total_count is None:
        summary["total_is_lower_bound"] = True
    return {
        "creatives": page.items,
        "query_summary": summary,
        "pagination": page.pagination,
        **views.sandbox_mark(ctx),
    }


async def _named(ctx: Context, wanted: Json) -> list[Json] | None:
    """The only creatives that can match, where the filters lead straight to them."""
    if "creative_ids" in wanted and (buys.scope_of(ctx) or ctx.sandbox_caller):
        keys = {assignments.key_of(ctx, id) for id in wanted["creative_ids"]}
    elif wanted.keys() & {"media_buy_ids", "assigned_to_packages"}:
        ids = wanted.get("media_buy_ids") or map(
            assignments.buy_id_of, wanted.get("assigned_to_packages", ())
        )
        found = await asyncio.gather(*(buys.find(ctx, id) for id in set(ids)))
        keys = {
            f"{'' if ctx.sandbox_caller else buy['account_id'] or ''}/{id}"
            for buy in filter(None, found)
            for package in buy["packages"]
            for id in package["approvals"]
        }
    else:
        return None
    creatives = await asyncio.gather(*(ctx.store.get(CREATIVES, key) for key in sorted(keys)))
    return [each for each in creatives if each and buys.is_visible(each, ctx)]


async def _whole_library(ctx: Context, scope: str) -> list[Json]:
    if sum(size for _, size in await ctx.store.counts(CREATIVES, scope)) > _MOST_SORTED_BY_USE:
        message = (
            f"A library of over {_MOST_SORTED_BY_USE:,} creatives cannot be sorted by "
            "assignment_count: filter by creative_ids or media_buy_ids, or sort by another field"
        )
        raise AdcpError("UNSUPPORTED_FEATURE", message, field="sort.field")
    return [each async for each in ctx.store.each(CREATIVES, where=buys.where_visible(ctx))]


def _period(wanted: Json, moment: str) -> tuple[str | None, str | None]:
    after, before = (wanted.get(f"{moment}_{side}") for side in ("after", "before"))
    return after and clock.in_utc(after, "filters"), before and clock.in_utc(before, "filters")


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
