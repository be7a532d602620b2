"""`list_creatives`: filters, sorts and pages a library."""

import asyncio
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from adcp_http import AdcpError, Context, Json, paginate, paging
from adcp_http.seller import clock
from adcp_http.seller.creatives import assignments, library
from adcp_http.seller.creatives.library import (
    ALL_ACCOUNTS,
    CREATIVES,
    Creative,
    account_scope,
    key_of,
)
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import buy_id_of
from adcp_http.seller.visibility import is_visible, sandbox_mark, scope_of, where_visible

_PRIVATE = ("key", "account_id", "sandbox", "provenance")
_FILTERS: dict[str, Callable[[Creative, Any], bool]] = {
    "creative_ids": lambda c, ids: c.creative_id in ids,
    "statuses": lambda c, statuses: c.status in statuses,
    "tags": lambda c, tags: set(tags) <= set(c.given.get("tags", ())),
    "tags_any": lambda c, tags: bool(set(tags) & set(c.given.get("tags", ()))),
    "name_contains": lambda c, text: text.casefold() in c.name.casefold(),
    "format_ids": lambda c, ids: c.given.get("format_id", {}).get("id") in {i["id"] for i in ids},
    "created_after": lambda c, time: c.created_date > clock.in_utc(time, "filters"),
    "created_before": lambda c, time: c.created_date < clock.in_utc(time, "filters"),
    "updated_after": lambda c, time: c.updated_date > clock.in_utc(time, "filters"),
    "updated_before": lambda c, time: c.updated_date < clock.in_utc(time, "filters"),
}
_FILTERS_BY_USE: dict[str, Callable[[dict[str, str], Any], bool]] = {
    "unassigned": lambda uses, wanted: wanted != bool(uses),
    "assigned_to_packages": lambda uses, ids: bool(uses.keys() & ids),
    "media_buy_ids": lambda uses, ids: any(buy_id_of(p) in ids for p in uses),
}
_STATUSES = ("processing", "pending_review", "approved", "suspended", "rejected", "archived")
_MOST_SORTED_BY_USE = 5_000


async def list_creatives(request: Json, ctx: Context) -> Json:
    wanted, sort = request.get("filters", {}), request.get("sort", {})
    for name in wanted.keys() - _FILTERS.keys() - _FILTERS_BY_USE.keys():
        message = f"The filters supported are: {', '.join([*_FILTERS, *_FILTERS_BY_USE])}"
        raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"filters.{name[:100]}")
    by, descending = sort.get("field", "created_date"), sort.get("direction", "desc") == "desc"
    await ctx.store.backfill(CREATIVES, lambda to, old: library.put(to, Creative.from_json(old)))
    statuses = wanted.get("statuses") or [each for each in _STATUSES if each != "archived"]
    account_id = scope_of(ctx)
    scope = account_scope(account_id) if account_id else ALL_ACCOUNTS
    where = {"status": statuses} | ({"sandbox": True} if ctx.sandbox and not account_id else {})
    own_or_seeded = (ctx.account_id, None) if ctx.sandbox_caller and ctx.account_id else None

    async def uses_of(creative: Creative) -> dict[str, str]:
        return await assignments.uses_of(ctx.store, creative.key)

    async def keep(creative: Creative) -> bool:
        if own_or_seeded and creative.account_id not in own_or_seeded:
            return False
        uses = await uses_of(creative) if wanted.keys() & _FILTERS_BY_USE else {}
        return all(
            _FILTERS[name](creative, value)
            if name in _FILTERS
            else _FILTERS_BY_USE[name](uses, value)
            for name, value in wanted.items()
        )

    async def show(creative: Creative) -> Json:
        return _listed(creative, await uses_of(creative), request)

    found = await _named(ctx, wanted)
    if found is None and by == "assignment_count":
        found = await _whole_library(ctx, scope)
    if found is not None:
        found = [each for each in found if each.status in statuses and await keep(each)]
        if by == "assignment_count":
            counts = {each.key: len(await uses_of(each)) for each in found}
            found.sort(key=lambda each: counts[each.key], reverse=descending)
        else:
            found.sort(key=attrgetter(by), reverse=descending)
        page, matched = await paginate(found, **paging(request)).shown(show), len(found)
    else:
        order = "created_date" if by == "status" else by
        is_filtered = own_or_seeded or wanted.keys() - {"statuses"}
        page = results = await ctx.store.search(
            CREATIVES,
            scope,
            sort=order,
            descending=descending,
            first_by="status" if by == "status" else None,
            where=where,
            between=_period(wanted, order.removesuffix("_date")),
            keep=(lambda stored: keep(Creative.from_json(stored))) if is_filtered else None,
            show=lambda stored: show(Creative.from_json(stored)),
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
        **sandbox_mark(ctx),
    }


async def _named(ctx: Context, wanted: Json) -> list[Creative] | None:
    """The only creatives that can match, where the filters lead straight to them."""
    if "creative_ids" in wanted and (scope_of(ctx) or ctx.sandbox_caller):
        keys = {key_of(ctx, id) for id in wanted["creative_ids"]}
    elif wanted.keys() & {"media_buy_ids", "assigned_to_packages"}:
        ids = wanted.get("media_buy_ids") or map(buy_id_of, wanted.get("assigned_to_packages", ()))
        found = await asyncio.gather(*(buys.find(ctx, id) for id in set(ids)))
        keys = {
            f"{'' if ctx.sandbox_caller else buy.account_id or ''}/{id}"
            for buy in filter(None, found)
            for package in buy.packages
            for id in package.approvals
        }
    else:
        return None
    creatives = await asyncio.gather(*(library.read(ctx.store, key) for key in sorted(keys)))
    return [each for each in creatives if each and is_visible(each, ctx)]


async def _whole_library(ctx: Context, scope: str) -> list[Creative]:
    if sum(size for _, size in await ctx.store.counts(CREATIVES, scope)) > _MOST_SORTED_BY_USE:
        message = (
            f"A library of over {_MOST_SORTED_BY_USE:,} creatives cannot be sorted by "
            "assignment_count: filter by creative_ids or media_buy_ids, or sort by another field"
        )
        raise AdcpError("UNSUPPORTED_FEATURE", message, field="sort.field")
    stored = ctx.store.each(CREATIVES, where=where_visible(ctx))
    return [Creative.from_json(each) async for each in stored]


def _period(wanted: Json, moment: str) -> tuple[str | None, str | None]:
    after, before = (wanted.get(f"{moment}_{side}") for side in ("after", "before"))
    return after and clock.in_utc(after, "filters"), before and clock.in_utc(before, "filters")


def _listed(creative: Creative, uses: dict[str, str], request: Json) -> Json:
    view = {name: value for name, value in creative.to_json().items() if name not in _PRIVATE}
    if request.get("include_assignments", True):
        assigned = [{"package_id": id, "assigned_date": date} for id, date in uses.items()]
        view["assignments"] = {"assignment_count": len(uses), "assigned_packages": assigned}
    if request.get("include_snapshot"):
        view["snapshot_unavailable_reason"] = "SNAPSHOT_UNSUPPORTED"
    return view
