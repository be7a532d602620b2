"""Media buys as buyers see them, and `get_media_buys`."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import to_builtins
from msgspec.structs import replace

from adcp_http import AdcpError, Context, Json, Page, paginate, paging
from adcp_http.seller import allowance, clock
from adcp_http.seller.media_buys import actions, buys
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.refusals import refuse_unsupported, require_short_query
from adcp_http.seller.visibility import sandbox_mark, where_visible

Shown = TypeVar("Shown")

_UNSHOWN = ("given", "terms", "approvals", "runs", "past_fees", "listed", "highest_daily_budget")
_PACKAGE_FIELDS = [name for name in Package.__struct_fields__ if name not in _UNSHOWN]
_package_values = attrgetter(*_PACKAGE_FIELDS)
_ECHOED = ("name", "daily_budget_cap", "pacing", "buyer_ref", "buyer_campaign_ref")


async def get_media_buys(request: Json, ctx: Context) -> Json:
    refuse_unsupported(request, ["indicator_types", "account_id", "buyer_refs"])
    show = partial(_listed, request, ctx.adcp_version)
    page, errors = await select(request, ctx, show, **paging(request))
    return {
        "media_buys": page.items,
        "pagination": page.pagination,
        **({"errors": errors} if errors else {}),
        **sandbox_mark(ctx),
    }


async def select(
    request: Json, ctx: Context, show: Callable[[Buy], Shown], **limits: Any
) -> tuple[Page[Shown], list[Json]]:
    """The buys that a request names, else the active ones; and an error for each unknown id."""
    require_short_query(request, "media_buy_ids", "status_filter")
    wanted = request.get("status_filter", ())
    statuses = {wanted} if isinstance(wanted, str) else set(wanted)
    if "media_buy_ids" not in request:
        errors = [] if await buys.catch_up(ctx.store) else [_still_catching_up()]
        where = where_visible(ctx) | {"status": statuses or "active"}
        return await ctx.store.list(
            buys.BUYS, where=where, convert=lambda stored: show(Buy.from_json(stored)), **limits
        ), errors

    positions: dict[str, int] = {}
    for position, id in enumerate(request["media_buy_ids"]):
        positions.setdefault(id, position)
    named, found, errors = paginate(list(positions), **limits), [], []
    batches = {some[0]: some for some in allowance.in_batches(named)}

    async def find(id: str) -> Buy | None:
        if id in batches:
            await ctx.store.read_ahead(buys.BUYS, batches[id])
        return await buys.find(ctx, id)

    page = await named.shown(find)
    for id, buy in zip(named, page, strict=False):
        if buy is None:
            errors.append(buys.no_such_buy(f"media_buy_ids[{positions[id]}]").to_json())
        elif not statuses or buy.status in statuses:
            found.append(show(buy))
    return Page(found, page.cursor), errors


def _still_catching_up() -> Json:
    message = "Many media buys have just started or ended, and some have their old status here"
    return AdcpError("SERVICE_UNAVAILABLE", message, suggestion="Ask again").to_json()


def package_view(package: Package, buy: Buy) -> Json:
    shown = {"start_time": buy.start_time, "end_time": buy.end_time}
    for name, value in zip(_PACKAGE_FIELDS, _package_values(package), strict=True):
        if value is not None:
            shown[name] = value
    if "bidding" in package.given:  # AdCP allows a package only one of the two.
        shown.pop("bid_price", None)
    return shown | package.given


def shown_as_given(buy: Buy) -> Json:
    """What the buyer set for the whole buy. Bank details are write-only."""
    shown = {name: buy.given[name] for name in _ECHOED if name in buy.given}
    if "daily_budget_cap" in shown or any("daily_budget_cap" in p.given for p in buy.packages):
        shown["budget_cap_timezone"] = buy.packages[0].terms.timezone if buy.packages else "UTC"
    if entity := buy.given.get("invoice_recipient"):
        shown["invoice_recipient"] = {k: v for k, v in entity.items() if k != "bank"}
    return shown


def creative_deadline(buy: Buy) -> Json:
    """Creatives are due by the start. After that, a buy can begin late until its end."""
    if buy.status not in ("pending_creatives", "pending_start"):
        return {}
    return {"creative_deadline": buy.start_time if buy.start_time > clock.now() else buy.end_time}


def _listed(request: Json, release: str, buy: Buy) -> Json:
    impairments = _impairments(buy)
    view: Json = {
        "media_buy_id": buy.media_buy_id,
        "status": buy.status,
        "start_time": buy.start_time,
        "end_time": buy.end_time,
        "revision": buy.revision,
        "confirmed_at": buy.confirmed_at,
        "created_at": buy.created_at,
        "updated_at": buy.updated_at,
        "currency": buy.currency,
        "total_budget": buy.total_budget,
        "packages": [_listed_package(package, buy, request) for package in buy.packages],
        "health": "impaired" if impairments else "ok",
        "impairments": impairments,
        **shown_as_given(buy),
        **creative_deadline(buy),
        **actions.offered(buy),
    }
    if "context" in buy.given:
        view["context"] = buy.given["context"]
    if buy.cancellation is not None:
        view["cancellation"] = buy.cancellation
    if buy.rejection_reason is not None:
        view["rejection_reason"] = buy.rejection_reason
    if buy.publisher_pause and not buy.has_ended:
        view["ext"] = {"paused_by_seller": to_builtins(buy.publisher_pause)}
    if (proposal := buy.proposal) and release >= "3.2":
        view["available_actions"] = actions.with_tasks(buy)
        view["accepted_proposal"] = proposal
        view["accepted_proposal_id"] = proposal["proposal_id"]
        view["accepted_proposal_terms_digest"] = proposal["terms_digest"]
    if entries := request.get("include_history"):
        view["history"] = to_builtins(buy.history[: int(entries)])
    return view


def _listed_package(package: Package, buy: Buy, request: Json) -> Json:
    view = package_view(package, buy)
    view["creative_approvals"] = [
        {"creative_id": id, **to_builtins(replace(approval, withdrawn=None))}
        for id, approval in package.approvals.items()
    ]
    if request.get("include_snapshot"):
        view["snapshot_unavailable_reason"] = "SNAPSHOT_UNSUPPORTED"
    return view


def _impairments(buy: Buy) -> list[Json]:
    """One for each assigned creative that was approved, and is no longer."""
    found: dict[str, Json] = {}
    for package in buy.packages:
        for id, approval in package.approvals.items():
            if (withdrawn := approval.withdrawn) and not (package.canceled or buy.has_ended):
                about = {"impairment_id": f"{buy.media_buy_id}:{id}", "resource_id": id}
                blank = {**about, "resource_type": "creative", **withdrawn, "package_ids": []}
                found.setdefault(id, blank)["package_ids"].append(package.package_id)
    return list(found.values())
