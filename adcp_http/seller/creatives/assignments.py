"""Which creatives run in which packages."""

from msgspec import Struct, convert

from adcp_http import AdcpError, Context, Documents, Json
from adcp_http.seller import clock
from adcp_http.seller.catalogue import formats
from adcp_http.seller.creatives import library
from adcp_http.seller.creatives.library import (
    Creative,
    key_of,
)
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import Approval, Buy, Package, buy_id_of
from adcp_http.seller.refusals import refuse_unsupported

_USES = "creative_uses"
_LAST_ASSIGNED = "creative_last_assigned"
_OFFLINE = ("rejected", "suspended", "archived")


class Assignment(Struct, array_like=True):
    """Stored beside the buy, so that a creative's packages can be found."""

    package_id: str
    since: str


async def uses_of(store: Documents, key: str) -> dict[str, str]:
    """The packages that a creative is assigned to, and when it was."""
    stored = [each async for each in store.each(_USES, where={"creative": key})]
    return {each.package_id: each.since for each in convert(stored, list[Assignment])}


async def replace(ctx: Context, package: Package, wanted: list[Json], field: str) -> None:
    """Makes these the package's creatives. It changes nothing if it raises."""
    by_id, approvals = {each["creative_id"]: each for each in wanted}, {}
    for id, assignment in by_id.items():
        refuse_unsupported(assignment, ("placement_ids", "placement_refs"), f"{field}.")
        creative = await library.read(ctx.store, key_of(ctx, id))
        # Before 3.2 a buyer may assign a creative first, and sync it afterwards.
        if creative is None and id not in package.approvals and ctx.adcp_version >= "3.2":
            raise AdcpError("CREATIVE_NOT_FOUND", f"Sync creative {id[:100]} first", field=field)
        approvals[id] = package.approvals.get(id) or _approval(creative, package, None)
        if id not in package.approvals and (reason := approvals[id].rejection_reason):
            raise AdcpError("CREATIVE_REJECTED", reason, field=field)
    for id in package.approvals.keys() ^ approvals.keys():
        await _note_use(ctx, package, id, in_use=id in approvals)
    package.creative_assignments, package.approvals = list(by_id.values()), approvals


async def release(ctx: Context, packages: list[Package]) -> None:
    """A canceled package lets go of its creatives, which stay in the library."""
    for package in packages:
        for id in package.approvals:
            await _note_use(ctx, package, id, in_use=False)


async def update_approvals(store: Documents, creative: Creative, in_hand: Buy | None) -> None:
    """Tells every buy that uses a creative how it now stands. The caller saves `in_hand`."""
    id, key = creative.creative_id, creative.key
    # Read so that an assignment which lands meanwhile, unseen by the list, stops this commit.
    await store.get(_LAST_ASSIGNED, key)
    for media_buy_id in {buy_id_of(package_id) for package_id in await uses_of(store, key)}:
        held = in_hand if in_hand and in_hand.media_buy_id == media_buy_id else None
        buy = held or await buys.read(store, media_buy_id)
        if buy is None or buy.has_ended:
            continue
        for package in buy.open_packages:
            if before := package.approvals.get(id):
                package.approvals[id] = _approval(creative, package, before)
        if not held:
            await buys.save_change(store, buy, "updated_creatives")


def _approval(creative: Creative | None, package: Package, before: Approval | None) -> Approval:
    if creative is None:
        return Approval("pending_review")
    options, status = package.terms.format_options, creative.status
    if status in _OFFLINE:
        reason = creative.rejection_reason or f"The creative is {status}"
    elif not formats.fitting(creative.given, options):
        reason = formats.why_unfit(creative.given, options)
    elif status == "approved":
        return Approval("approved")
    else:
        return Approval("pending_review", withdrawn=_withdrawal(before, status))
    return Approval("rejected", reason, _withdrawal(before, status))


def _withdrawal(before: Approval | None, status: str) -> Json | None:
    """Losing a creative that was approved impairs the buy until it is approved again."""
    if before is None:
        return None
    if before.withdrawn or before.approval_status != "approved":
        return before.withdrawn
    transition = {"from": "approved", "to": "rejected" if status == "approved" else status}
    return {"transition": transition, "reason_code": "content_rejected", "observed_at": clock.now()}


async def _note_use(ctx: Context, package: Package, id: str, *, in_use: bool) -> None:
    key, package_id = key_of(ctx, id), package.package_id
    if in_use:
        use, index = Assignment(package_id, clock.now()), {"creative": key}
        await ctx.store.put(_USES, f"{package_id} {key}", use, index=index)
        await ctx.store.put(_LAST_ASSIGNED, key, package_id)
    else:
        await ctx.store.delete(_USES, f"{package_id} {key}")
