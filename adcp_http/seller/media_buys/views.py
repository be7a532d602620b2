"""Media buys as buyers see them, and `get_media_buys`."""

from functools import partial

from adcp_http import MEDIA_BUY, Context, Json, Page, paginate, paging
from adcp_http.seller.media_buys import actions, buys

_BUY_FIELDS = (
    "media_buy_id", "name", "status", "currency", "start_time", "end_time", "revision",
    "confirmed_at", "created_at", "updated_at", "cancellation", "rejection_reason", "context",
)  # fmt: skip
_PRIVATE_PACKAGE_FIELDS = ("terms", "approvals")


async def get_media_buys(request: Json, ctx: Context) -> Json:
    page, errors = await select(request, ctx, **paging(request))
    return {
        "media_buys": [_listed(buy, request) for buy in page],
        "pagination": page.pagination,
        **({"errors": errors} if errors else {}),
        **sandbox_mark(ctx),
    }


async def select(
    request: Json, ctx: Context, *, limit: int, cursor: str | None, **size: int
) -> tuple[Page[Json], list[Json]]:
    """The buys that a request names, else the active ones; and an error for each unknown id."""
    wanted = request.get("status_filter")
    statuses = [wanted] if isinstance(wanted, str) else wanted
    if "media_buy_ids" not in request:
        await buys.catch_up(ctx.store)
        where = buys.where_visible(ctx) | {"status": statuses or "active"}
        return await ctx.store.list(buys.BUYS, where=where, limit=limit, cursor=cursor, **size), []

    ids = list(dict.fromkeys(request["media_buy_ids"]))
    named, found, errors = paginate(ids, limit=limit, cursor=cursor, **size), [], []
    page = await named.shown(partial(buys.find, ctx))
    for id, buy in zip(named, page, strict=False):
        if buy is None:
            field = f"media_buy_ids[{request['media_buy_ids'].index(id)}]"
            errors.append(buys.not_found(field).to_json())
        elif not statuses or buy["status"] in statuses:
            found.append(buy)
    return Page(found, page.cursor), errors


def outcome(buy: Json, ctx: Context) -> Json:
    """What the reply to every create and update says."""
    return {
        "media_buy_id": buy["media_buy_id"],
        "media_buy_status": buy["status"],
        "revision": buy["revision"],
        "currency": buy["currency"],
        "total_budget": buys.total_budget(buy),
        **actions.offered(buy),
        **sandbox_mark(ctx),
    }


def package_view(package: Json, buy: Json) -> Json:
    shown = {name: value for name, value in package.items() if name not in _PRIVATE_PACKAGE_FIELDS}
    return {"start_time": buy["start_time"], "end_time": buy["end_time"]} | shown


def sandbox_mark(ctx: Context) -> Json:
    return {"sandbox": True} if ctx.sandbox else {}


def _listed(buy: Json, request: Json) -> Json:
    impairments = _impairments(buy)
    view = {name: buy[name] for name in _BUY_FIELDS if name in buy} | {
        "total_budget": buys.total_budget(buy),
        "packages": [_listed_package(package, buy, request) for package in buy["packages"]],
        "health": "impaired" if impairments else "ok",
        "impairments": impairments,
        **actions.offered(buy),
    }
    if entries := request.get("include_history"):
        view["history"] = buy["history"][: int(entries)]
    return view


def _listed_package(package: Json, buy: Json, request: Json) -> Json:
    view = package_view(package, buy)
    view["creative_approvals"] = [
        {"creative_id": id, **{k: v for k, v in approval.items() if k != "withdrawn"}}
        for id, approval in package["approvals"].items()
    ]
    if request.get("include_snapshot"):
        view["snapshot_unavailable_reason"] = "SNAPSHOT_UNSUPPORTED"
    return view


def _impairments(buy: Json) -> list[Json]:
    """One for each assigned creative that was approved, and is no longer."""
    found: dict[str, Json] = {}
    for package in () if MEDIA_BUY.is_final(buy["status"]) else buys.open_packages(buy):
        for id, approval in package["approvals"].items():
            if withdrawn := approval.get("withdrawn"):
                about = {"impairment_id": f"{buy['media_buy_id']}:{id}", "resource_id": id}
                blank = {**about, "resource_type": "creative", **withdrawn, "package_ids": []}
                found.setdefault(id, blank)["package_ids"].append(package["package_id"])
    return list(found.values())
