"""`list_creatives`: filters, sorts and pages a library."""

from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Any

from adcp_http import AdcpError, Context, Documents, Json, paginate, paging
from adcp_http.seller import allowance, clock, refusals
from adcp_http.seller.allowance import Allowance, read_all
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
    "tags": lambda c, tags: tags <= set(c.given.get("tags", ())),
    "tags_any": lambda c, tags: not tags.isdisjoint(c.given.get("tags", ())),
    "name_contains": lambda c, text: text in c.name.casefold(),
    "format_ids": lambda c, ids: c.given.get("format_id", {}).get("id") in ids,
    "created_after": lambda c, time: c.created_date > time,
    "created_before": lambda c, time: c.created_date < time,
    "updated_after": lambda c, time: c.updated_date > time,
    "updated_before": lambda c, time: c.updated_date < time,
}
_FILTERS_BY_USE: dict[str, Callable[[dict[str, str], Any], bool]] = {
    "assigned_to_packages": lambda uses, ids: not ids.isdisjoint(uses),
    "media_buy_ids": lambda uses, ids: any(buy_id_of(p) in ids for p in uses),
}
_SUPPORTED = (*_FILTERS, "unassigned", *_FILTERS_BY_USE)
_STATUSES = ("processing", "pending_review", "approved", "suspended", "rejected", "archived")
_MOST_SORTED_BY_USE = 5_000
_MOST_BUYS = 1_000
_MOST_ASKED_SINGLY = 500


async def list_creatives(request: Json, ctx: Context) -> Json:
    wanted, sort = _read_filters(request), request.get("sort", {})
    within = Allowance("filters", "Name fewer creatives or buys, or set include_assignments false")
    uses = _Uses(ctx.store, wanted, within)
    by, descending = sort.get("field", "created_date"), sort.get("direction", "desc") == "desc"
    await ctx.store.backfill(CREATIVES, lambda to, old: library.put(to, Creative.from_json(old)))
    statuses = sorted(wanted.get("statuses") or set(_STATUSES) - {"archived"})
    account_id = scope_of(ctx)
    scope = account_scope(account_id) if account_id else ALL_ACCOUNTS
    where = {"status": statuses} | ({"sandbox": True} if ctx.sandbox and not account_id else {})
    own_or_seeded = (ctx.account_id, None) if ctx.sandbox_caller and ctx.account_id else None

    def may_match(creative: Creative) -> bool:
        if own_or_seeded and creative.account_id not in own_or_seeded:
            return False
        return all(_FILTERS[name](creative, wanted[name]) for name in wanted.keys() & _FILTERS)

    async def keep(stored: Json) -> bool:
        within.examine(stored)
        return may_match(Creative.from_json(stored)) and await uses.passes(stored["key"])

    async def show(creative: Creative) -> Json:
        shown = await uses.of(creative.key) if request.get("include_assignments", True) else None
        return _listed(creative, shown, request)

    found = await _named(ctx, wanted, within)
    if found is None and by == "assignment_count":
        found = await _whole_library(ctx, scope, within)
    if found is not None:
        found = [each for each in found if each.status in statuses and may_match(each)]
        if uses.is_filtered or by == "assignment_count":
            await uses.read_ahead([each.key for each in found])
        if uses.is_filtered:
            passes = await read_all(uses.passes, (each.key for each in found))
            found = [each for each in found if passes[each.key]]
        if by == "assignment_count":
            packages = await read_all(uses.of, (each.key for each in found))
            found.sort(key=lambda each: len(packages[each.key]), reverse=descending)
        else:
            found.sort(key=attrgetter(by), reverse=descending)
        page, matched = await paginate(found, **paging(request)).shown(show), len(found)
    else:
        order = "created_date" if by == "status" else by
        search = partial(
            ctx.store.search,
            CREATIVES,
            scope,
            sort=order,
            descending=descending,
            first_by="status" if by == "status" else None,
            where=where,
            between=_period(wanted, order.removesuffix("_date")),
            **paging(request),
        )
        if uses.is_filtered:
            await uses.read_ahead(keys := await _examined(search, may_match, within))
            await read_all(uses.passes, keys)
        page = results = await search(
            keep=keep if own_or_seeded or wanted.keys() - {"statuses"} else None,
            show=lambda stored: show(Creative.from_json(stored)),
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


class _Uses:
    """The packages of each creative, read once, and the filters that depend on them."""

    def __init__(self, store: Documents, wanted: Json, within: Allowance) -> None:
        self.is_filtered = not wanted.keys().isdisjoint(("unassigned", *_FILTERS_BY_USE))
        self._store, self._wanted, self._within = store, wanted, within
        self._packages: dict[str, dict[str, str]] = {}
        self._assigned: dict[str, bool] = {}

    async def read_ahead(self, keys: list[str]) -> None:
        """For very many creatives, reading every assignment costs less than asking about each."""
        if len(keys) <= _MOST_ASKED_SINGLY:
            return
        if (uses := await assignments.all_uses(self._store, self._within)) is not None:
            self._packages = {key: uses.get(key, {}) for key in keys}
            self._assigned = {key: key in uses for key in keys}

    async def of(self, key: str) -> dict[str, str]:
        if key not in self._packages:
            self._packages[key] = await assignments.uses_of(self._store, key, self._within)
        return self._packages[key]

    async def passes(self, key: str) -> bool:
        for name in self._wanted.keys() & _FILTERS_BY_USE:
            if not _FILTERS_BY_USE[name](await self.of(key), self._wanted[name]):
                return False
        if "unassigned" not in self._wanted:
            return True
        if key not in self._assigned:
            self._assigned[key] = await assignments.is_assigned(self._store, key)
        return self._assigned[key] is not self._wanted["unassigned"]


async def _examined(
    search: Callable[..., Awaitable[Any]], may_match: Callable[[Creative], bool], within: Allowance
) -> list[str]:
    """The keys that a search will ask about one by one, so that they can be read together."""
    keys = []

    async def note(stored: Json) -> bool:
        within.examine(stored)
        if may_match(Creative.from_json(stored)):
            keys.append(stored["key"])
        return False

    await search(keep=note)
    return keys


def _read_filters(request: Json) -> Json:
    """In the form that costs least for each creative that they are tried on."""
    refusals.require_short_query(request, "filters")
    wanted: Json = {}
    for name, value in request.get("filters", {}).items():
        if name not in _SUPPORTED:
            message = f"The filters supported are: {', '.join(_SUPPORTED)}"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"filters.{name[:100]}")
        if name == "format_ids":
            wanted[name] = {each["id"] for each in value}
        elif name == "name_contains":
            wanted[name] = value.casefold()
        elif name.endswith(("_after", "_before")):
            wanted[name] = clock.in_utc(value, "filters")
        else:
            wanted[name] = set(value) if isinstance(value, list) else value
    return wanted


async def _named(ctx: Context, wanted: Json, within: Allowance) -> list[Creative] | None:
    """The only creatives that can match, where the filters lead straight to them."""
    if "creative_ids" in wanted and (scope_of(ctx) or ctx.sandbox_caller):
        keys = {key_of(ctx, id) for id in wanted["creative_ids"]}
    elif wanted.keys() & {"media_buy_ids", "assigned_to_packages"}:
        packages = wanted.get("assigned_to_packages", ())
        ids = wanted.get("media_buy_ids") or set(map(buy_id_of, packages))
        refusals.require_few(_MOST_BUYS, len(ids), "media buys", field="filters", of="A filter")
        keys = set()
        for buy in (await read_all(partial(buys.read, ctx.store, within=within), ids)).values():
            if buy and is_visible(buy, ctx):
                scope = "" if ctx.sandbox_caller else buy.account_id or ""
                keys |= {f"{scope}/{id}" for package in buy.packages for id in package.approvals}
    else:
        return None
    creatives = await read_all(partial(library.read, ctx.store, within=within), sorted(keys))
    return [each for each in creatives.values() if each and is_visible(each, ctx)]


async def _whole_library(ctx: Context, scope: str, within: Allowance) -> list[Creative]:
    if sum(size for _, size in await ctx.store.counts(CREATIVES, scope)) > _MOST_SORTED_BY_USE:
        message = (
            f"A library of over {_MOST_SORTED_BY_USE:,} creatives cannot be sorted by "
            "assignment_count: filter by creative_ids or media_buy_ids, or sort by another field"
        )
        raise AdcpError("UNSUPPORTED_FEATURE", message, field="sort.field")
    found, cursor = [], None
    while True:
        page = await ctx.store.list(CREATIVES, where=where_visible(ctx), limit=500, cursor=cursor)
        for stored in page:
            within.spend(allowance.CREATIVE_READ, stored)
            found.append(Creative.from_json(stored))
        if (cursor := page.cursor) is None:
            return found


def _period(wanted: Json, moment: str) -> tuple[str | None, str | None]:
    return wanted.get(f"{moment}_after"), wanted.get(f"{moment}_before")


def _listed(creative: Creative, uses: dict[str, str] | None, request: Json) -> Json:
    view = {name: value for name, value in creative.to_json().items() if name not in _PRIVATE}
    if uses is not None:
        assigned = [{"package_id": id, "assigned_date": date} for id, date in uses.items()]
        view["assignments"] = {"assignment_count": len(uses), "assigned_packages": assigned}
    if request.get("include_snapshot"):
        view["snapshot_unavailable_reason"] = "SNAPSHOT_UNSUPPORTED"
    return view
