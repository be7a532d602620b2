"""Which creatives run in which packages."""

from adcp_http import MEDIA_BUY, AdcpError, Context, Documents, Json
from adcp_http.seller import clock
from adcp_http.seller.catalogue import formats
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.packages import refuse_unsupported

CREATIVES = "creatives"

_USES = "creative_uses"
_LAST_ASSIGNED = "creative_last_assigned"
_OFFLINE = ("rejected", "suspended", "archived")


def key_of(ctx: Context, creative_id: str) -> str:
    """Creative ids are the buyer's own, and each account has its own set."""
    return f"{buys.scope_of(ctx) or ''}/{creative_id}"


def buy_id_of(package_id: str) -> str:
    return package_id.rpartition(".")[0]


async def uses_of(store: Documents, key: str) -> dict[str, str]:
    """The packages that a creative is assigned to, and when it was."""
    return {id: since async for id, since in store.each(_USES, where={"creative": key})}


async def replace(ctx: Context, package: Json, wanted: list[Json], field: str) -> None:
    """Makes these the package's creatives. It changes nothing if it raises."""
    by_id, approvals = {each["creative_id"]: each for each in wanted}, {}
    for id, assignment in by_id.items():
        refuse_unsupported(assignment, ("placement_ids", "placement_refs"), f"{field}.")
        creative = await ctx.store.get(CREATIVES, key_of(ctx, id))
        # Before 3.2 a buyer may assign a creative first, and sync it afterwards.
        if creative is None and id not in package["approvals"] and ctx.adcp_version >= "3.2":
            raise AdcpError("CREATIVE_NOT_FOUND", f"Sync creative {id[:100]} first", field=field)
        approvals[id] = package["approvals"].get(id) or _approval(creative, package, None)
        if id not in package["approvals"] and approvals[id]["approval_status"] == "rejected":
            raise AdcpError("CREATIVE_REJECTED", approvals[id]["rejection_reason"], field=field)
    for id in package["approvals"].keys() ^ approvals.keys():
        await _note_use(ctx, package, id, in_use=id in approvals)
    package |= {"creative_assignments": list(by_id.values()), "approvals": approvals}


async def release(ctx: Context, packages: list[Json]) -> None:
    """A canceled package lets go of its creatives, which stay in the library."""
    for package in packages:
        for id in package["approvals"]:
            await _note_use(ctx, package, id, in_use=False)


async def spread(store: Documents, key: str, creative: Json, in_hand: Json | None = None) -> None:
    """Tells every buy that uses a creative how it now stands. The caller saves `in_hand`."""
    id = creative["creative_id"]
    # Read so that an assignment which lands meanwhile, unseen by the list, stops this commit.
    await store.get(_LAST_ASSIGNED, key)
    for media_buy_id in {buy_id_of(package_id) for package_id in await uses_of(store, key)}:
        held = in_hand if in_hand and in_hand["media_buy_id"] == media_buy_id else None
        buy = held or await buys.read(store, media_buy_id)
        if buy is None or MEDIA_BUY.is_final(buy["status"]):
            continue
        for package in buys.open_packages(buy):
            if before := package["approvals"].get(id):
                package["approvals"][id] = _approval(creative, package, before)
        if not held:
            await buys.save_change(store, buy, "updated_creatives")


def _approval(creative: Json | None, package: Json, before: Json | None) -> Json:
    options = package["terms"]["format_options"]
    if creative is None:
        return {"approval_status": "pending_review"}
    status = creative["status"]
    if status in _OFFLINE:
        reason = creative.get("rejection_reason") or f"The creative is {status}"
    elif not formats.fitting(creative, options):
        reason = formats.why_unfit(creative, options)
    elif status == "approved":
        return {"approval_status": "approved"}
    else:
        return {"approval_status": "pending_review"} | _withdrawal(before, status)
    return {"approval_status": "rejected", "rejection_reason": reason} | _withdrawal(before, status)


def _withdrawal(before: Json | None, status: str) -> Json:
    """Losing a creative that was approved impairs the buy until it is approved again."""
    if before and "withdrawn" in before:
        return {"withdrawn": before["withdrawn"]}
    if not before or before["approval_status"] != "approved":
        return {}
    transition = {"from": "approved", "to": "rejected" if status == "approved" else status}
    why = {"reason_code": "content_rejected", "observed_at": clock.now()}
    return {"withdrawn": {"transition": transition, **why}}


async def _note_use(ctx: Context, package: Json, id: str, *, in_use: bool) -> None:
    key, package_id = key_of(ctx, id), package["package_id"]
    if in_use:
        use, index = [package_id, clock.now()], {"creative": key}
        await ctx.store.put(_USES, f"{package_id} {key}", use, index=index)
        await ctx.store.put(_LAST_ASSIGNED, key, package_id)
    else:
        await ctx.store.delete(_USES, f"{package_id} {key}")
