"""Which creatives run in which packages."""

from collections.abc import Iterable

from msgspec import Struct, convert, json

from adcp_http import AdcpError, Context, Documents, Json
from adcp_http.seller import allowance, clock, refusals
from adcp_http.seller.allowance import Allowance, read_all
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
_MOST_AT_ONE_GO = 15_000
_OFFLINE = ("rejected", "suspended", "archived")


class Assignment(Struct, array_like=True):
    """Stored beside the buy, so that a creative's packages can be found."""

    package_id: str
    since: str


async def uses_of(store: Documents, key: str, within: Allowance | None = None) -> dict[str, str]:
    """The packages that a creative is assigned to, and when it was."""
    stored = []
    if within:
        within.spend(allowance.ASSIGNMENTS_LISTED)
    async for each in store.each(_USES, where={"creative": key}):
        if within:
            within.spend(allowance.ASSIGNMENT_READ)
        stored.append(each)
    return {each.package_id: each.since for each in convert(stored, list[Assignment])}


async def all_uses(store: Documents, within: Allowance) -> dict[str, dict[str, str]] | None:
    """`uses_of` each creative that has any, or None if they are too many to read at one go."""
    uses: dict[str, dict[str, str]] = {}
    count = 0
    async for id, stored in store.items(_USES):
        if (count := count + 1) > _MOST_AT_ONE_GO:
            return None
        within.spend(allowance.ASSIGNMENT_READ)
        use = convert(stored, Assignment)
        uses.setdefault(id.removeprefix(f"{use.package_id} "), {})[use.package_id] = use.since
    return uses


async def is_assigned(store: Documents, key: str) -> bool:
    return bool(await store.list(_USES, where={"creative": key}, limit=1))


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
        self, store: Documents, within: Allowance | None = None, in_hand: Buy | None = None
    ) -> None:
        self._store, self._within, self._in_hand = store, within, in_hand
        self._creatives: dict[str, Creative | None] = {}
        self._buys: dict[str, Buy | None] = {in_hand.media_buy_id: in_hand} if in_hand else {}
        self._changed_creatives: dict[str, Creative] = {}
        self._changed_buys: dict[str, Buy] = {}
        self._misfits: dict[tuple[str, bytes], str | None] = {}

    @classmethod
    def of_request(cls, ctx: Context, field: str, in_hand: Buy | None = None) -> "Batch":
        suggestion = "Send fewer creatives and assignments, or a much-used creative under a new id"
        return cls(ctx.store, Allowance(field, suggestion), in_hand)

    async def creative(self, key: str) -> Creative | None:
        if key not in self._creatives:
            self._creatives[key] = await library.read(self._store, key, self._within)
        return self._creatives[key]

    async def buy(self, id: str) -> Buy | None:
        if id not in self._buys:
            self._buys[id] = await buys.read(self._store, id, self._within)
        return self._buys[id]

    async def read_ahead(self, ctx: Context, naming: Iterable[Json]) -> None:
        """Reads the creatives that these name, in fewer trips than one by one."""
        await read_all(self.creative, (key_of(ctx, each["creative_id"]) for each in naming))

    def put(self, creative: Creative) -> None:
        self._creatives[creative.key] = self._changed_creatives[creative.key] = creative

    async def store_creatives(self) -> None:
        """Tells every buy that uses one of them how it now stands."""
        used: dict[str, dict[str, Creative]] = {}
        for key, uses in (await read_all(self._uses_of, self._changed_creatives)).items():
            creative = self._changed_creatives[key]
            for package_id in uses:
                used.setdefault(buy_id_of(package_id), {})[creative.creative_id] = creative
        for media_buy_id, buy in (await read_all(self.buy, used)).items():
            creatives = used[media_buy_id]
            if buy is None or buy.has_ended:
                continue
            for package in buy.open_packages:
                for id in package.approvals.keys() & creatives.keys():
                    before = package.approvals[id]
                    package.approvals[id] = self._approval(creatives[id], package, before)
            self._changed_buys[media_buy_id] = buy
        for creative in self._changed_creatives.values():
            self._spend(allowance.CREATIVE_WRITTEN)
            await library.put(self._store, creative)

    async def approve(
        self, ctx: Context, package: Package, assignment: Json, field: str
    ) -> Approval:
        """How the creative would stand in the package. Raises if it cannot be assigned."""
        refuse_unsupported(assignment, ("placement_ids", "placement_refs"), f"{field}.")
        id = assignment["creative_id"]
        if id in package.approvals:
            return package.approvals[id]
        creative = await self.creative(key_of(ctx, id))
        # Before 3.2 a buyer may assign a creative first, and sync it afterwards.
        if creative is None and ctx.adcp_version >= "3.2":
            raise AdcpError("CREATIVE_NOT_FOUND", f"Sync creative {id[:100]} first", field=field)
        approval = self._approval(creative, package, None)
        if approval.rejection_reason:
            raise AdcpError("CREATIVE_REJECTED", approval.rejection_reason, field=field)
        return approval

    async def replace(
        self, ctx: Context, buy: Buy, package: Package, wanted: list[Json], field: str
    ) -> None:
        """Makes these the package's creatives."""
        by_id = {each["creative_id"]: each for each in wanted}
        approvals = {id: await self.approve(ctx, package, by_id[id], field) for id in by_id}
        for id in package.approvals.keys() ^ approvals.keys():
            self._spend(allowance.ASSIGNMENT_CHANGED)
            await _note_use(ctx, package, id, in_use=id in approvals)
        package.creative_assignments, package.approvals = list(by_id.values()), approvals
        self._changed_buys[buy.media_buy_id] = buy

    async def save_buys(self) -> None:
        for buy in self._changed_buys.values():
            if buy is not self._in_hand:
                await buys.save_change(self._store, buy, "updated_creatives")

    async def _uses_of(self, key: str) -> dict[str, str]:
        # Read so that an assignment which lands meanwhile, unseen by the list, stops this commit.
        if await self._store.get(_LAST_ASSIGNED, key) is None:
            return {}
        return await uses_of(self._store, key, self._within)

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
        if reason:
            return Approval("rejected", reason, _withdrawal(before, status))
        if status == "approved":
            return Approval("approved")
        return Approval("pending_review", withdrawn=_withdrawal(before, status))

    def _misfit(self, creative: Creative, options: list[Json]) -> str | None:
        """Why it fits none of the formats. Many packages have the same ones."""
        if (pair := (creative.key, json.encode(options))) not in self._misfits:
            fits = formats.fitting(creative.given, options)
            self._misfits[pair] = None if fits else formats.why_unfit(creative.given, options)
        return self._misfits[pair]


async def release(ctx: Context, packages: list[Package]) -> None:
    """A canceled package lets go of its creatives, which stay in the library."""
    for package in packages:
        for id in package.approvals:
            await _note_use(ctx, package, id, in_use=False)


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
