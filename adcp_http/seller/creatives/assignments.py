"""Which creatives run in which packages."""

from collections.abc import Iterable

from msgspec import json

from adcp_http import AdcpError, Context, Documents, Json
from adcp_http.seller import allowance, clock, refusals
from adcp_http.seller.allowance import Allowance, read_all
from adcp_http.seller.creatives import content, fit, library, policy, queue, uses
from adcp_http.seller.creatives.library import Creative, key_of
from adcp_http.seller.media_buys import buys
from adcp_http.seller.media_buys.buys import Approval, Buy, Package, buy_id_of
from adcp_http.seller.refusals import refuse_unsupported

PLACEMENTS = ("placement_ids", "placement_refs")
_OFFLINE = ("rejected", "suspended", "archived")


def count_in(buy: Buy) -> int:
    return sum(len(package.approvals) for package in buy.open_packages)


def require_few_in(buy: Buy, field: str, *, before: int) -> None:
    """A buy that is over the limit already may stay as it is, or shrink."""
    if (count := count_in(buy)) > before:
        limit = refusals.MOST_ASSIGNMENTS
        refusals.require_few(limit, count, "assignments", field=field, of="A media buy")


class Batch:
    """One request's work on creatives and their buys, each read once and saved once.

    `put` the creatives, then `store_creatives`, then `replace` assignments, then `save_buys`.
    The caller saves the buy `in_hand`.
    """

    def __init__(
        self,
        store: Documents,
        shared: Documents,
        buyer: str,
        within: Allowance | None = None,
        in_hand: Buy | None = None,
    ) -> None:
        self.store, self.buyer = store, buyer
        self._shared, self._within, self._in_hand = shared, within, in_hand
        self._creatives: dict[str, Creative | None] = {}
        self._buys: dict[str, Buy | None] = {in_hand.media_buy_id: in_hand} if in_hand else {}
        self._changed_creatives: dict[str, Creative] = {}
        self._changed_buys: dict[str, Buy] = {}
        self._misfits: dict[tuple[str, bytes], str | None] = {}

    @classmethod
    def of_request(cls, ctx: Context, field: str, in_hand: Buy | None = None) -> "Batch":
        suggestion = "Send fewer creatives and assignments, or a much-used creative under a new id"
        buyer = ctx.auth_info.principal if ctx.auth_info else ""
        return cls(ctx.store, ctx.shared, buyer, Allowance(field, suggestion), in_hand)

    async def creative(self, key: str) -> Creative | None:
        if key not in self._creatives:
            self._creatives[key] = await library.read(self.store, key, self._within)
        return self._creatives[key]

    async def buy(self, id: str) -> Buy | None:
        if id not in self._buys:
            self._buys[id] = await buys.read(self.store, id, self._within)
        return self._buys[id]

    async def read_ahead(self, ctx: Context, naming: Iterable[Json]) -> None:
        """Reads the creatives that these name, in fewer trips than one by one."""
        keys = (key_of(ctx, each["creative_id"]) for each in naming)
        self._creatives = await library.read_many(self.store, keys, self._within) | self._creatives

    def put(self, creative: Creative) -> None:
        """In place of the one that has been read under its key."""
        if old := self._creatives[creative.key]:
            creative.review_id = old.review_id
        self._creatives[creative.key] = self._changed_creatives[creative.key] = creative

    async def save(self, creative: Creative) -> None:
        """Every step, for one creative."""
        await self.creative(creative.key)
        self.put(creative)
        await self.store_creatives()
        await self.save_buys()

    async def store_creatives(self) -> None:
        """Tells every buy that uses one of them how it now stands."""
        used: dict[str, dict[str, Creative]] = {}
        changed = self._changed_creatives
        for key, packages in (await uses.read(self.store, changed, self._within)).items():
            for package_id in packages:
                used.setdefault(buy_id_of(package_id), {})[changed[key].creative_id] = changed[key]
        for media_buy_id, buy in (await read_all(self.buy, used)).items():
            creatives = used[media_buy_id]
            if buy is None or buy.has_ended:
                continue
            for package in buy.open_packages:
                for id in package.approvals.keys() & creatives.keys():
                    before = package.approvals[id]
                    package.approvals[id] = self._approval(creatives[id], package, before)
                    if package.approvals[id] != before:
                        self._changed_buys[media_buy_id] = buy
        for creative in changed.values():
            self._spend(allowance.CREATIVE_WRITTEN)
            await self._requeue(creative)
            await library.put(self.store, creative)

    async def approve(
        self, ctx: Context, package: Package, assignment: Json, field: str
    ) -> Approval:
        """How the creative would stand in the package. Raises if it cannot be assigned."""
        refuse_unsupported(assignment, PLACEMENTS, f"{field}.")
        id = assignment["creative_id"]
        if id in package.approvals:
            return package.approvals[id]
        creative = await self.creative(key_of(ctx, id))
        # Before 3.2 a buyer may assign a creative first, and sync it afterwards.
        if creative is None and ctx.adcp_version >= "3.2":
            raise AdcpError("CREATIVE_NOT_FOUND", f"Sync creative {id[:100]} first", field=field)
        approval = self._approval(creative, package, None)
        if ctx.task_id:  # An order can be approved though its creative was rejected meanwhile.
            return approval
        if creative and (breach := _breach(creative, package, field)):
            raise breach
        if approval.rejection_reason:
            raise AdcpError("CREATIVE_REJECTED", approval.rejection_reason, field=field)
        return approval

    async def replace(
        self, ctx: Context, buy: Buy, package: Package, wanted: list[Json], field: str
    ) -> None:
        """Makes these the package's creatives."""
        by_id = _by_creative(wanted, field)
        check_rotation(list(by_id.values()), field)
        approvals = {id: await self.approve(ctx, package, by_id[id], field) for id in by_id}
        moved = {key_of(ctx, id): id in approvals for id in package.approvals.keys() ^ approvals}
        self._spend(allowance.ASSIGNMENT_CHANGED * len(moved))
        await uses.change(self.store, package.package_id, moved)
        package.creative_assignments, package.approvals = list(by_id.values()), approvals
        self._changed_buys[buy.media_buy_id] = buy

    async def save_buys(self) -> None:
        for buy in self._changed_buys.values():
            if buy is not self._in_hand:
                await buys.save_change(self.store, self._shared, buy, "updated_creatives")

    async def _requeue(self, creative: Creative) -> None:
        """Its entry's id follows from its content, so a verdict on older content finds none."""
        review_id = None
        if creative.status == "pending_review" and not creative.sandbox:
            fingerprint = content.fingerprint(creative.given)
            review_id = f"rv_{content.digest(self.buyer, creative.key, fingerprint)}"
        if review_id == creative.review_id:
            return
        if creative.review_id:
            await queue.remove(self._shared, creative.review_id)
        if review_id:
            entry = queue.Entry(review_id, self.buyer, creative.key, creative.updated_date)
            await queue.put(self._shared, entry)
        creative.review_id = review_id

    def _spend(self, step: int) -> None:
        if self._within:
            self._within.spend(step)

    def _approval(
        self, creative: Creative | None, package: Package, before: Approval | None
    ) -> Approval:
        if creative is None:
            return Approval("pending_review")
        status = creative.status
        if status in _OFFLINE:
            reason: str | None = creative.rejection_reason or f"The creative is {status}"
        else:
            reason = self._misfit(creative, package.terms.format_options)
            if breach := _breach(creative, package, "creative"):
                reason = reason or breach.message
        if reason:
            return Approval("rejected", reason, _withdrawal(before, status, package))
        if status == "approved":
            return Approval("approved")
        return Approval("pending_review", withdrawn=before.withdrawn if before else None)

    def _misfit(self, creative: Creative, options: list[Json]) -> str | None:
        """Why it fits none of the formats. Many packages have the same ones."""
        if (pair := (creative.key, json.encode(options))) not in self._misfits:
            named = fit.as_named_by_buyer(creative.given)
            fits = fit.fitting(named, options)
            self._misfits[pair] = None if fits else fit.why_unfit(named, options)
        return self._misfits[pair]


async def release(store: Documents, buy: Buy, packages: list[Package]) -> None:
    """A canceled package lets go of its creatives, which stay in the library."""
    for package in packages:
        keys = [
            library.key_in(None if buy.sandbox else buy.account_id, id) for id in package.approvals
        ]
        if buy.sandbox:  # With test credentials, all accounts share one library.
            keys += [library.key_in(buy.account_id, id) for id in package.approvals]
        await uses.change(store, package.package_id, dict.fromkeys(keys, False))


def check_rotation(assignments: list[Json], field: str) -> None:
    """The rotation is passed on with the order, so it must have one meaning."""
    modes = {each.get("rotation_mode", "weighted") for each in assignments}
    places = [
        (a.get("group_id"), a["sequence_position"]) for a in assignments if "sequence_position" in a
    ]
    if len(modes) > 1:
        message = "All the creatives of a package must have the same rotation_mode"
    elif modes != {"weighted"} and any("weight" in each for each in assignments):
        message = "A weight needs the rotation_mode weighted"
    elif modes == {"sequential"} and len(set(places)) < len(assignments):
        message = "In sequential rotation, each creative needs a sequence_position of its own"
    elif modes != {"sequential"} and places:
        message = "A sequence_position needs the rotation_mode sequential"
    else:
        return
    raise AdcpError("INVALID_REQUEST", message, field=field)


def _by_creative(wanted: list[Json], field: str) -> dict[str, Json]:
    """A creative may come inline and be assigned too, if the two agree."""
    by_id: dict[str, Json] = {}
    for each in wanted:
        earlier = by_id.get(id := each["creative_id"], {})
        if earlier | each != each | earlier:
            message = f"Creative {id[:100]} is assigned to the package twice, on different terms"
            raise AdcpError("INVALID_REQUEST", message, field=field)
        by_id[id] = earlier | each
    return by_id


def _breach(creative: Creative, package: Package, field: str) -> AdcpError | None:
    return policy.breach(creative.given, package.terms.creative_policy, field)


def _withdrawal(before: Approval | None, status: str, package: Package) -> Json | None:
    """Losing a creative that was approved impairs the buy until it is approved again.

    A wait for review is no impairment in AdCP, but its end is, if it leaves nothing to run.
    """
    if before is None:
        return None
    was = before.approval_status
    is_left_empty = was == "pending_review" and package.runs and not package.can_run
    if before.withdrawn or not (was == "approved" or is_left_empty):
        return before.withdrawn
    transition = {"from": was, "to": status if status in _OFFLINE else "rejected"}
    return {"transition": transition, "reason_code": "content_rejected", "observed_at": clock.now()}
