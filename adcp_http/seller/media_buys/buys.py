"""Stores media buys, and moves each through its statuses as creatives and dates arrive."""

from adcp_http import MEDIA_BUY, AdcpError, Context, Documents, Json
from adcp_http.seller import clock

BUYS = "media_buys"
OWNERS = "media_buy_owners"
"""Shared: whose documents hold each live buy, so that the publisher can find it by id."""

_DUE = "media_buys_due"
_HISTORY_KEPT = 100


def scope_of(ctx: Context) -> str | None:
    """The account whose buys and creatives a call sees, or None for all of the caller's.

    The accounts of a caller with test credentials share theirs, as test suites expect.
    """
    return None if ctx.sandbox_caller else ctx.account_id


def where_visible(ctx: Context) -> Json:
    """What `is_visible` checks, as a filter for `list`."""
    if scope := scope_of(ctx):
        return {"account_id": scope}
    return {"sandbox": True} if ctx.sandbox else {}


def is_visible(document: Json, ctx: Context) -> bool:
    return where_visible(ctx).items() <= document.items()


async def find(ctx: Context, media_buy_id: str) -> Json | None:
    buy = await read(ctx.store, media_buy_id)
    return buy if buy and is_visible(buy, ctx) else None


async def require(ctx: Context, media_buy_id: str) -> Json:
    if buy := await find(ctx, media_buy_id):
        return buy
    raise not_found("media_buy_id")


def not_found(field: str) -> AdcpError:
    return AdcpError("MEDIA_BUY_NOT_FOUND", "There is no such media buy", field=field)


async def read(store: Documents, media_buy_id: str) -> Json | None:
    """The buy as it is now, which may be further on than when it was stored."""
    buy: Json | None = await store.get(BUYS, media_buy_id)
    while buy and (due := _next_due(buy)) and due <= clock.now():
        settle(buy, due)
        record(buy, "completed" if buy["status"] == "completed" else "activated", due)
    return buy


async def save(store: Documents, buy: Json) -> None:
    id, sandbox = buy["media_buy_id"], buy["sandbox"]
    due, was_due = _next_due(buy), buy.get("due")
    if was_due and was_due != due:
        await store.delete(_DUE, f"{was_due} {id}")
    if due and due != was_due:
        await store.put(_DUE, f"{due} {id}", [due, id], sandbox=sandbox)
    buy["due"] = due
    index = {name: buy[name] for name in ("account_id", "status", "sandbox")}
    await store.put(BUYS, id, buy, index=index, sandbox=sandbox)


async def catch_up(store: Documents) -> None:
    """Stores the starts and ends that have passed, so that listing by status is right."""
    first = await store.list(_DUE, limit=1)
    if not first.items or first.items[0][0] > clock.now():
        return
    passed = []
    async for due, media_buy_id in store.each(_DUE):
        if due > clock.now():
            break
        passed.append(media_buy_id)
    for media_buy_id in passed:
        if buy := await read(store, media_buy_id):
            await save(store, buy)


def settle(buy: Json, moment: str) -> None:
    """Gives a buy the status that its creatives, dates and pause call for."""
    if buy["status"] == "pending_creatives" and all(map(_can_run, open_packages(buy))):
        MEDIA_BUY.move(buy, "pending_start")
    if buy["status"] == "pending_start" and moment >= buy["start_time"]:
        MEDIA_BUY.move(buy, "active")
    if buy["status"] in ("active", "paused"):
        running = "paused" if buy["paused"] else "active"
        MEDIA_BUY.move(buy, "completed" if moment >= buy["end_time"] else running)


def record(buy: Json, action: str, moment: str) -> None:
    """Counts one change."""
    buy["revision"] += 1
    buy["updated_at"] = moment
    entry = {"revision": buy["revision"], "timestamp": moment, "action": action}
    buy["history"] = [entry, *buy["history"]][:_HISTORY_KEPT]


async def save_change(store: Documents, buy: Json, action: str) -> None:
    moment = clock.now()
    settle(buy, moment)
    record(buy, action, moment)
    await save(store, buy)


def open_packages(buy: Json) -> list[Json]:
    return [package for package in buy["packages"] if not package.get("canceled")]


def total_budget(buy: Json) -> float:
    return float(round(sum(package["budget"] for package in open_packages(buy)), 6))


def package_in(buy: Json, package_id: str, field: str) -> Json:
    for package in buy["packages"]:
        if package["package_id"] == package_id:
            return package  # type: ignore[no-any-return]
    raise AdcpError("PACKAGE_NOT_FOUND", "There is no such package", field=field)


def _can_run(package: Json) -> bool:
    return any(each["approval_status"] == "approved" for each in package["approvals"].values())


def _next_due(buy: Json) -> str | None:
    field = {"pending_start": "start_time", "active": "end_time", "paused": "end_time"}
    return buy[field[buy["status"]]] if buy["status"] in field else None
