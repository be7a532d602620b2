"""`list_creatives`: filters, sorts and pages a library."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from adcp_http import AdcpError, Context, Documents, Json, Page, canonical_url, paginate, paging
from adcp_http.seller import allowance, clock, refusals
from adcp_http.seller.allowance import Allowance, read_all
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.creatives import library, uses
from adcp_http.seller.creatives.library import ALL_ACCOUNTS, CREATIVES, account_scope, key_of
from adcp_http.seller.creatives.uses import Uses
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import buy_id_of
from adcp_http.seller.visibility import is_visible, sandbox_mark, scope_of

_PRIVATE = (
    "key", "account_id", "sandbox", "provenance", "review_id", "replaced_unseen",
    "audit_observations",
)  # fmt: skip
_ALWAYS_LISTED = (
    "creative_id", "name", "status", "created_date", "updated_date", "format_id", "format_kind",
)  # fmt: skip
_LISTED_WITH = {"status": "rejection_reason", "snapshot": "snapshot_unavailable_reason"}
# Each is tried on a creative as it is stored. None here has a concept or variables.
_FILTERS: dict[str, Callable[[Json, Any], bool]] = {
    "creative_ids": lambda c, ids: c["creative_id"] in ids,
    "statuses": lambda c, statuses: c["status"] in statuses,
    "tags": lambda c, tags: tags <= set(c.get("tags", ())),
    "tags_any": lambda c, tags: not tags.isdisjoint(c.get("tags", ())),
    "name_contains": lambda c, text: text in c["name"].casefold(),
    "format_ids": lambda c, ids: "format_id" in c and _identity(c["format_id"]) in ids,
    "format_kinds": lambda c, is_of_kind: is_of_kind(c),
    "asset_types": lambda c, types: any(
        isinstance(each, dict) and each.get("asset_type") in types for each in c["assets"].values()
    ),
    "concept_ids": lambda c, ids: False,
    "has_variables": lambda c, has: not has,
    "created_after": lambda c, time: c["created_date"] > time,
    "created_before": lambda c, time: c["created_date"] < time,
    "updated_after": lambda c, time: c["updated_date"] > time,
    "updated_before": lambda c, time: c["updated_date"] < time,
}
_FILTERS_BY_USE: dict[str, Callable[[Uses, Any], bool]] = {
    "assigned_to_packages": lambda uses, ids: not ids.isdisjoint(uses),
    "media_buy_ids": lambda uses, ids: any(buy_id_of(p) in ids for p in uses),
    "unassigned": lambda uses, unassigned: bool(uses) is not unassigned,
}
_SUPPORTED = (*_FILTERS, *_FILTERS_BY_USE)
_BEFORE_3_0 = ("account_id", "include_performance", "include_sub_assets")
_STATUSES = ("processing", "pending_review", "approved", "suspended", "rejected", "archived")
_MOST_SORTED_BY_USE = 5_000
_MOST_BUYS = 1_000
_DEFAULT_ASSIGNMENT_LIMIT = 50


class Listing:
    def __init__(self, catalogue: LiveCatalogue) -> None:
        self._catalogue = catalogue

    async def list_creatives(self, request: Json, ctx: Context) -> Json:
        if request.get("assignment_projection") == "matching":
            refusals.refuse_unsupported(request, ["assignment_projection"])
        refusals.refuse_unsupported(request, filter(request.get, _BEFORE_3_0))
        wanted = _read_filters(request)
        if kinds := wanted.get("format_kinds"):
            options = (await CatalogueView.of(self._catalogue, ctx)).format_options
            wanted["format_kinds"] = _test_of_kind(kinds, options)
        query = _Query(ctx, wanted)
        page, matched = await query.page(request)
        asked = request.get("fields")
        has_uses = request.get("include_assignments", True) and (
            not asked or "assignments" in asked
        )
        if has_uses:
            await query.uses.read_ahead(each["key"] for each in page)
        # Before 3.2 a reply could not say that it had left some out.
        limit = None
        if ctx.adcp_version >= "3.2":
            limit = int(request.get("assignment_limit", _DEFAULT_ASSIGNMENT_LIMIT))
        for creative in page:
            if has_uses:
                creative["assignments"] = _assignments(query.uses[creative["key"]], limit)
            if request.get("include_snapshot"):
                creative["snapshot_unavailable_reason"] = "SNAPSHOT_UNSUPPORTED"
            for name in _PRIVATE:
                creative.pop(name, None)
        summary: Json = {"total_matching": matched, "returned": len(page)}
        if page.total_count is None:
            summary["total_is_lower_bound"] = True
        return {
            "creatives": _only(asked, page.items) if asked else page.items,
            "query_summary": summary,
            "pagination": page.pagination,
            **sandbox_mark(ctx),
        }


class _Query:
    def __init__(self, ctx: Context, wanted: Json) -> None:
        self._ctx, self._wanted = ctx, wanted
        suggestion = "Name fewer creatives or buys, or set include_assignments false"
        self._within = Allowance("filters", suggestion)
        self.uses = _KnownUses(ctx.store, self._within)
        self._tests = [(_FILTERS[n], wanted[n]) for n in wanted.keys() & _FILTERS]
        self._tests_of_use = [
            (_FILTERS_BY_USE[n], wanted[n]) for n in wanted.keys() & _FILTERS_BY_USE
        ]
        account_id = scope_of(ctx)
        self._scope = account_scope(account_id) if account_id else ALL_ACCOUNTS
        self._where: Json = {
            "status": sorted(wanted.get("statuses") or set(_STATUSES) - {"archived"})
        }
        if ctx.sandbox and not account_id:
            self._where["sandbox"] = True
        has_seeded = ctx.sandbox_caller and ctx.account_id
        self._own_or_seeded = (ctx.account_id, None) if has_seeded else None

    async def page(self, request: Json) -> tuple[Page[Json], int]:
        """With how many match, or are known to."""
        sort = request.get("sort", {})
        by, descending = sort.get("field", "created_date"), sort.get("direction", "desc") == "desc"
        await library.list_older_records(self._ctx.store)
        found = await self._named()
        if found is None and by != "assignment_count":
            return await self._search(request, by, descending)
        found = await self._whole_library() if found is None else found
        found = [c for c in found if c["status"] in self._where["status"] and self._may_match(c)]
        if self._tests_of_use or by == "assignment_count":
            await self.uses.read_ahead(each["key"] for each in found)
            found = list(filter(self._is_used_as_wanted, found))
        if by == "assignment_count":
            found.sort(key=lambda each: len(self.uses[each["key"]]), reverse=descending)
        else:
            found.sort(key=itemgetter(by), reverse=descending)
        return paginate(found, **paging(request)), len(found)

    async def _search(self, request: Json, by: str, descending: bool) -> tuple[Page[Json], int]:
        order, wanted = "created_date" if by == "status" else by, self._wanted
        moment = order.removesuffix("_date")
        search = partial(
            self._ctx.store.search,
            CREATIVES,
            self._scope,
            sort=order,
            descending=descending,
            first_by="status" if by == "status" else None,
            where=self._where,
            between=(wanted.get(f"{moment}_after"), wanted.get(f"{moment}_before")),
            **paging(request),
        )
        if self._tests_of_use:
            await self.uses.read_ahead(await self._examined(search))
        is_filtered = self._own_or_seeded or wanted.keys() - {"statuses"}
        results = await search(keep=self._keep if is_filtered else None)
        return results, results.matched

    async def _examined(self, search: Callable[..., Awaitable[Any]]) -> list[str]:
        """The keys that a search will ask about one by one, so that they can be read together."""
        keys = []

        async def note(stored: Json) -> bool:
            self._within.examine(stored)
            if self._may_match(stored):
                keys.append(stored["key"])
            return False

        await search(keep=note)
        return keys

    async def _keep(self, stored: Json) -> bool:
        self._within.examine(stored)
        if not self._may_match(stored):
            return False
        if self._tests_of_use:
            await self.uses.read_ahead([stored["key"]])
        return self._is_used_as_wanted(stored)

    def _may_match(self, stored: Json) -> bool:
        if self._own_or_seeded and stored["account_id"] not in self._own_or_seeded:
            return False
        return all(test(stored, value) for test, value in self._tests)

    def _is_used_as_wanted(self, stored: Json) -> bool:
        return all(test(self.uses[stored["key"]], value) for test, value in self._tests_of_use)

    async def _named(self) -> list[Json] | None:
        """The only creatives that can match, where the filters lead straight to them."""
        ctx, wanted, within = self._ctx, self._wanted, self._within
        if "creative_ids" in wanted and (scope_of(ctx) or ctx.sandbox_caller):
            keys = {key_of(ctx, id) for id in wanted["creative_ids"]}
        elif wanted.keys() & {"media_buy_ids", "assigned_to_packages"}:
            packages = wanted.get("assigned_to_packages", ())
            ids = wanted.get("media_buy_ids") or set(map(buy_id_of, packages))
            refusals.require_few(_MOST_BUYS, len(ids), "media buys", field="filters", of="A filter")
            keys = set()
            for buy in (await read_all(partial(buys.read, ctx.store, within=within), ids)).values():
                if buy and is_visible(buy, ctx):
                    scope = None if ctx.sandbox_caller else buy.account_id
                    keys |= {library.key_in(scope, id) for p in buy.packages for id in p.approvals}
        else:
            return None
        creatives = await library.read_many(ctx.store, sorted(keys), within)
        return [each.to_json() for each in creatives.values() if each and is_visible(each, ctx)]

    async def _whole_library(self) -> list[Json]:
        store = self._ctx.store
        if (
            sum(size for _, size in await store.counts(CREATIVES, self._scope))
            > _MOST_SORTED_BY_USE
        ):
            message = (
                f"A library of over {_MOST_SORTED_BY_USE:,} creatives cannot be sorted by "
                "assignment_count: filter by creative_ids or media_buy_ids, or choose another sort"
            )
            raise AdcpError("UNSUPPORTED_FEATURE", message, field="sort.field")
        found = []
        async for stored in library.each(store, self._scope, self._where):
            self._within.spend(allowance.CREATIVE_READ, stored)
            found.append(stored)
        return found


class _KnownUses(dict[str, Uses]):
    """By creative, each read once."""

    def __init__(self, store: Documents, within: Allowance) -> None:
        self._store, self._within = store, within

    async def read_ahead(self, keys: Iterable[str]) -> None:
        if unread := [key for key in keys if key not in self]:
            self.update(await uses.read(self._store, unread, self._within))


def _read_filters(request: Json) -> Json:
    """In the form that costs least for each creative that they are tried on."""
    refusals.require_short_query(request, "filters")
    wanted: Json = {}
    for name, value in request.get("filters", {}).items():
        if name == "indicator_types":  # A seller with no indicators is asked to ignore it.
            continue
        if name not in _SUPPORTED:
            message = f"The filters supported are: {', '.join(_SUPPORTED)}"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=f"filters.{name[:100]}")
        if name == "format_ids":
            wanted[name] = set(map(_identity, value))
        elif name == "name_contains":
            wanted[name] = value.casefold()
        elif name.endswith(("_after", "_before")):
            wanted[name] = clock.in_utc(value, "filters")
        elif name in ("format_kinds", "asset_types"):  # The schemas before 3.2 let anything by.
            wanted[name] = set(map(str, value)) if isinstance(value, list) else {str(value)}
        else:
            wanted[name] = set(value) if isinstance(value, list) else value
    return wanted


def _identity(format_id: Json) -> tuple[str, str]:
    return canonical_url(format_id["agent_url"]), format_id["id"]


def _test_of_kind(kinds: set[str], options: list[Json]) -> Callable[[Json], bool]:
    """A creative that names its format by id has that format's kind."""
    ids = {
        r["id"] for o in options if o["format_kind"] in kinds for r in o.get("v1_format_ref", ())
    }
    return lambda c: c.get("format_kind") in kinds or c.get("format_id", {}).get("id") in ids


def _assignments(packages: Uses, limit: int | None) -> Json:
    assigned = [
        {"package_id": id, "assigned_date": date} for id, date in islice(packages.items(), limit)
    ]
    view: Json = {"assignment_count": len(packages), "assigned_packages": assigned}
    if len(assigned) < len(packages):
        view |= {"returned_assignment_count": len(assigned), "assignments_truncated": True}
    return view


def _only(fields: list[str], creatives: list[Json]) -> list[Json]:
    kept = {*_ALWAYS_LISTED, *fields, *map(_LISTED_WITH.get, fields)}
    if "localization" in kept:
        kept.add("assets")
    return [{name: value for name, value in each.items() if name in kept} for each in creatives]
