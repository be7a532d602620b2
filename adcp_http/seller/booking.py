"""Creating and updating media buys."""

from collections.abc import Callable

from adcp_http import AccountBook, AdcpError, Context, Json, new_id, require_changeable
from adcp_http.seller import clock, refusals
from adcp_http.seller.catalogue.products import Catalogue, Shelf
from adcp_http.seller.creatives import assignments, library
from adcp_http.seller.delivery.reports import Delivery
from adcp_http.seller.media_buys import actions, buys, packages, views
from adcp_http.seller.media_buys.changes import Changes, check_flight

QUOTES = "quotes"
"""Shared: the products of each request that waits for approval, as they were when it came."""

_AS_GIVEN = (
    "name", "brand", "po_number", "agency_estimate_number", "invoice_recipient", "pacing",
    "context",
)  # fmt: skip
_UNSUPPORTED = (
    "artifact_webhook", "bidding", "daily_budget_cap", "frequency_cap", "reporting_webhook",
)  # fmt: skip

Reply = Callable[[Json, list[Json]], Json]
"""Words the reply, given the buy and the packages that the request touched."""


class Buying:
    """`approved` holds the quoted products while a request that waited is being carried out."""

    def __init__(
        self,
        catalogue: Catalogue,
        accounts: AccountBook,
        delivery: Delivery,
        approved: list[Json] | None = None,
    ) -> None:
        self.catalogue = catalogue
        self.approved = approved
        self._accounts = accounts
        self._delivery = delivery

    async def create_media_buy(self, request: Json, ctx: Context) -> Json:
        def reply(buy: Json, added: list[Json]) -> Json:
            shown = [views.package_view(package, buy) for package in added]
            return views.outcome(buy, ctx) | {
                "confirmed_at": buy["confirmed_at"],
                "packages": shown,
            }

        return await self.create(request, ctx, reply)

    async def update_media_buy(self, request: Json, ctx: Context) -> Json:
        def reply(buy: Json, touched: list[Json]) -> Json:
            return views.outcome(buy, ctx) | {
                "implementation_date": buy["updated_at"],
                "affected_packages": [views.package_view(package, buy) for package in touched],
            }

        return await self.update(request, ctx, reply)

    async def create(
        self, request: Json, ctx: Context, reply: Reply, listed_in: str = "packages"
    ) -> Json:
        _refuse_unsupported(request)
        if listed_in not in request:
            message = "This seller makes no proposals: send packages"
            code = "PROPOSAL_NOT_FOUND" if "proposal_id" in request else "INVALID_REQUEST"
            raise AdcpError(code, message, field=listed_in)
        buy, shelf = new_buy(request, ctx), await self.shelf(ctx)
        check_flight(buy, may_start_in_past=self.approved is not None)
        added = await _add_packages(buy, request[listed_in], shelf, ctx, listed_in)
        _check_whole(buy, request)
        if (ctx.account or {}).get("currency", buy["currency"]) != buy["currency"]:
            message = f"These prices are in {buy['currency']}: use an account in that currency"
            raise AdcpError("INVALID_REQUEST", message, field="account.currency")

        if actions.is_guaranteed(added) and self._must_wait(ctx):
            return await self._submit(ctx, shelf, added)
        await self._accounts.keep(ctx)
        await buys.save_change(ctx.store, buy, "created")
        if ctx.auth_info and not ctx.sandbox:
            owner = {"media_buy_id": buy["media_buy_id"], "principal": ctx.auth_info.principal}
            await ctx.shared.put(buys.OWNERS, buy["media_buy_id"], owner)
        return reply(buy, added)

    async def update(self, request: Json, ctx: Context, reply: Reply) -> Json:
        buy = await buys.require(ctx, request["media_buy_id"])
        # A request that waited was checked against the revision of its day.
        require_changeable(buy, request if self.approved is None else {})
        _refuse_unsupported(request)
        shelf, changes = await self.shelf(ctx), Changes(buy, approved=self.approved is not None)
        if request.get("canceled"):
            changes.cancel(request)
            await assignments.release(ctx, buy["packages"])
            await buys.save_change(ctx.store, buy, "canceled")
            return reply(buy, [])

        buy |= {name: request[name] for name in ("name", "invoice_recipient") if name in request}
        changes.to_buy(request)
        touched = []
        for number, asked in enumerate(request.get("packages", ())):
            field = f"packages[{number}]"
            package = buys.package_in(buy, asked["package_id"], f"{field}.package_id")
            changes.to_package(package, asked, field)
            if package.get("canceled"):
                await assignments.release(ctx, [package])
            else:
                await _attach_creatives(buy, package, asked, shelf, ctx, field)
            touched.append(package)
        if "new_packages" in request:
            actions.require(buy, buy["packages"], "add_packages")
        added = await _add_packages(
            buy, request.get("new_packages", []), shelf, ctx, "new_packages"
        )
        _check_whole(buy, request)
        await self._delivery.require_budgets_cover_spend(ctx, buy, changes.reduced)

        if (changes.promises_more or actions.is_guaranteed(added)) and self._must_wait(ctx):
            return await self._submit(ctx, shelf, added)
        await buys.save_change(ctx.store, buy, "updated")
        return reply(buy, touched + added)

    async def shelf(self, ctx: Context) -> Shelf:
        if self.approved:
            return Shelf(self.catalogue, self.approved)
        return await Shelf.of(self.catalogue, ctx)

    def _must_wait(self, ctx: Context) -> bool:
        """Nobody is asked to approve a sandbox buy, which never runs."""
        return self.approved is None and not ctx.sandbox

    async def _submit(self, ctx: Context, shelf: Shelf, added: list[Json]) -> Json:
        ctx.discard_writes()
        await self._accounts.keep(ctx)
        submitted = await ctx.submit("Guaranteed delivery needs the publisher's approval")
        quoted = [shelf.get(package["product_id"]) for package in added]
        await ctx.shared.put(QUOTES, submitted["task_id"], quoted)
        return submitted


def new_buy(request: Json, ctx: Context) -> Json:
    moment = clock.now()
    return {name: request[name] for name in _AS_GIVEN if name in request} | {
        "media_buy_id": new_id("mb"),
        "account_id": ctx.account_id,
        "sandbox": ctx.sandbox,
        "status": "pending_creatives",
        "paused": request.get("paused", False),
        "start_time": clock.in_utc(request["start_time"], "start_time"),
        "end_time": clock.in_utc(request["end_time"], "end_time"),
        "created_at": moment,
        "confirmed_at": moment,
        "revision": 0,
        "history": [],
        "packages": [],
    }


def _refuse_unsupported(request: Json) -> None:
    packages.refuse_unsupported(request, _UNSUPPORTED)
    if request.get("budget_allocation", {}).get("mode", "fixed") != "fixed":
        packages.refuse_unsupported(request, ["budget_allocation"])


def _check_whole(buy: Json, request: Json) -> None:
    # A small request is let through, so that a buy which is over the limit can still be paused.
    if refusals.size_of(request) > refusals.SMALL_REQUEST_BYTES:
        refusals.require_at_most(refusals.BUY_BYTES, buy, "A media buy", field="packages")
    if not buys.open_packages(buy):
        message = "That would leave no package: cancel the media buy instead"
        raise AdcpError("INVALID_REQUEST", message, field="packages")
    for package in buys.open_packages(buy):
        packages.check_dates(package, buy)
    total = {"amount": buys.total_budget(buy), "currency": buy["currency"]}
    if not total.items() <= request.get("total_budget", total).items():
        message = f"total_budget must be the sum of the packages' budgets: {total}"
        raise AdcpError("INVALID_REQUEST", message, field="total_budget")


async def _add_packages(
    buy: Json, wanted: list[Json], shelf: Shelf, ctx: Context, listed_in: str
) -> list[Json]:
    first = len(buy["packages"])
    if first + len(wanted) > packages.MOST_PER_BUY:
        message = f"A media buy can have {packages.MOST_PER_BUY} packages at most"
        raise AdcpError("INVALID_REQUEST", message, field=listed_in)
    for number, asked in enumerate(wanted):
        field = f"{listed_in}[{number}]"
        buy["packages"].append(packages.new_package(asked, buy, shelf, field))
        await _attach_creatives(buy, buy["packages"][-1], asked, shelf, ctx, field)
    return list(buy["packages"][first:])


async def _attach_creatives(
    buy: Json, package: Json, asked: Json, shelf: Shelf, ctx: Context, field: str
) -> None:
    if not asked.keys() & {"creatives", "creative_assignments"}:
        return
    wanted = list(asked.get("creative_assignments", ()))
    for creative in asked.get("creatives", ()):
        await library.store(ctx, creative, shelf.format_options, in_hand=buy)
        wanted.append({k: creative[k] for k in ("creative_id", "weight") if k in creative})
    await assignments.replace(ctx, package, wanted, field)
