"""The tools that book and change media buys. They join the catalogue, creatives and delivery."""

from collections.abc import Callable, Collection
from functools import partial

from adcp_http import AccountBook, AdcpError, Context, Json
from adcp_http.seller import refusals
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.creatives import assignments
from adcp_http.seller.creatives.inline import Inline, entries
from adcp_http.seller.delivery.reports import Delivery
from adcp_http.seller.media_buys import actions, buys, packages, replies
from adcp_http.seller.media_buys.buys import Buy, Package
from adcp_http.seller.media_buys.changes import Changes, check_flight
from adcp_http.seller.refusals import refuse_unsupported

QUOTES = "quotes"
"""Shared: where the first release kept a waiting request's products, now its task's state."""

_UNSUPPORTED = (
    "artifact_webhook", "bidding", "daily_budget_cap", "frequency_cap", "reporting_webhook",
)  # fmt: skip

Reply = Callable[[Buy, list[Package]], Json]
"""Builds the reply, given the buy and the packages that the request touched."""


class Booking:
    """`approved` holds the quoted products while a request that waited is being carried out."""

    def __init__(
        self,
        catalogue: LiveCatalogue,
        accounts: AccountBook,
        delivery: Delivery,
        trusted_buyers: Collection[str],
        approved: list[Json] | None = None,
    ) -> None:
        self._trusted = trusted_buyers
        self._catalogue = catalogue
        self._approved = approved
        self._accounts = accounts
        self._delivery = delivery

    async def create_media_buy(self, request: Json, ctx: Context) -> Json:
        return await self._create(request, ctx, partial(replies.create_media_buy, ctx))

    async def update_media_buy(self, request: Json, ctx: Context) -> Json:
        return await self._update(request, ctx, partial(replies.update_media_buy, ctx))

    async def buy_products(self, request: Json, ctx: Context) -> Json:
        is_new = self._approved is None
        if is_new and request["feed_version"] != (await self._on_sale(ctx)).version:
            message = "The catalogue has changed: call list_products for its feed_version"
            raise AdcpError("PRODUCT_EXPIRED", message, field="feed_version")
        order = {"brand": request["account"].get("brand")} | request
        if "purchase_order_ref" in request:
            order["po_number"] = request["purchase_order_ref"]
        return await self._create(order, ctx, partial(replies.buy_products, order), "purchases")

    async def control_media_buy(self, request: Json, ctx: Context) -> Json:
        return await self._update(request, ctx, replies.control_media_buy)

    async def _create(
        self, request: Json, ctx: Context, reply: Reply, listed_in: str = "packages"
    ) -> Json:
        _refuse_unsupported(request)
        if listed_in not in request:
            message = "This seller makes no proposals: send packages"
            code = "PROPOSAL_NOT_FOUND" if "proposal_id" in request else "INVALID_REQUEST"
            raise AdcpError(code, message, field=listed_in)
        buy, on_sale = Buy.new(request, ctx), await self._on_sale(ctx)
        check_flight(buy, may_start_in_past=self._approved is not None)
        added = _add_packages(buy, request[listed_in], on_sale, listed_in)
        creatives = Inline(ctx, entries(added, request, listed_in), on_sale, self._trusted)
        await creatives.attach_to(buy)
        _check_whole(buy, request)
        if (ctx.account or {}).get("currency", buy.currency) != buy.currency:
            message = f"These prices are in {buy.currency}: use an account in that currency"
            raise AdcpError("INVALID_REQUEST", message, field="account.currency")

        if actions.is_guaranteed(added) and self._must_wait(ctx):
            return await self._submit(ctx, on_sale, added, creatives)
        await self._accounts.keep(ctx)
        await buys.save_change(ctx.store, buy, "created")
        if ctx.auth_info and not ctx.sandbox:
            owner = {"media_buy_id": buy.media_buy_id, "principal": ctx.auth_info.principal}
            await ctx.shared.put(buys.OWNERS, buy.media_buy_id, owner)
        return reply(buy, added)

    async def _update(self, request: Json, ctx: Context, reply: Reply) -> Json:
        buy = await buys.require(ctx, request["media_buy_id"])
        # A request that waited was checked against the revision of its day.
        buy.require_changeable(request if self._approved is None else {})
        _refuse_unsupported(request)
        on_sale, changes = (
            await self._on_sale(ctx),
            Changes(buy, approved=self._approved is not None),
        )
        if request.get("canceled"):
            changes.cancel(request)
            await assignments.release(ctx.store, buy, buy.packages)
            await buys.save_change(ctx.store, buy, "canceled")
            return reply(buy, [])

        changes.to_buy(request)
        named, touched = request.get("packages", ()), []
        refusals.require_few(packages.MOST_PER_BUY, len(named), "packages", field="packages")
        for number, asked in enumerate(named):
            field = f"packages[{number}]"
            package = buy.package(asked["package_id"], f"{field}.package_id")
            changes.to_package(package, asked, field)
            if package.canceled:
                await assignments.release(ctx.store, buy, [package])
            touched.append(package)
        if "new_packages" in request:
            actions.require(buy, buy.packages, "add_packages")
        added = _add_packages(buy, request.get("new_packages", []), on_sale, "new_packages")
        naming = entries(touched, request, "packages") + entries(added, request, "new_packages")
        creatives = Inline(ctx, naming, on_sale, self._trusted)
        await creatives.attach_to(buy)
        _check_whole(buy, request)
        await self._delivery.require_budgets_cover_spend(ctx, buy, changes.reduced)

        if (changes.promises_more or actions.is_guaranteed(added)) and self._must_wait(ctx):
            return await self._submit(ctx, on_sale, added, creatives)
        await buys.save_change(ctx.store, buy, "updated")
        return reply(buy, list({each.package_id: each for each in touched + added}.values()))

    async def _on_sale(self, ctx: Context) -> CatalogueView:
        if self._approved:
            return CatalogueView(await self._catalogue.current(), self._approved)
        return await CatalogueView.of(self._catalogue, ctx)

    def _must_wait(self, ctx: Context) -> bool:
        """Nobody is asked to approve a sandbox buy, which never runs."""
        return self._approved is None and not ctx.sandbox

    async def _submit(
        self, ctx: Context, on_sale: CatalogueView, added: list[Package], creatives: Inline
    ) -> Json:
        ctx.discard_writes()
        await self._accounts.keep(ctx)
        quoted = [on_sale.get(each.product_id) for each in added if each.product_id]
        reply = await ctx.submit("Guaranteed delivery needs the publisher's approval", state=quoted)
        await creatives.keep_while_waiting(reply["task_id"])
        return reply


def _refuse_unsupported(request: Json) -> None:
    refuse_unsupported(request, _UNSUPPORTED)
    if request.get("budget_allocation", {}).get("mode", "fixed") != "fixed":
        refuse_unsupported(request, ["budget_allocation"])


def _check_whole(buy: Buy, request: Json) -> None:
    # A small request is let through, so that a buy which is over the limit can still be paused.
    if refusals.size_of(request) > refusals.SMALL_REQUEST_BYTES:
        refusals.require_at_most(refusals.BUY_BYTES, buy.to_json(), "A media buy", field="packages")
    if not buy.open_packages:
        message = "That would leave no package: cancel the media buy instead"
        raise AdcpError("INVALID_REQUEST", message, field="packages")
    for package in buy.open_packages:
        packages.check_dates(package, buy)
    total = {"amount": buy.total_budget, "currency": buy.currency}
    if not total.items() <= request.get("total_budget", total).items():
        message = f"total_budget must be the sum of the packages' budgets: {total}"
        raise AdcpError("INVALID_REQUEST", message, field="total_budget")


def _add_packages(
    buy: Buy, wanted: list[Json], on_sale: CatalogueView, listed_in: str
) -> list[Package]:
    first = len(buy.packages)
    if first + len(wanted) > packages.MOST_PER_BUY:
        message = f"A media buy can have {packages.MOST_PER_BUY} packages at most"
        raise AdcpError("INVALID_REQUEST", message, field=listed_in)
    for number, asked in enumerate(wanted):
        buy.packages.append(packages.new_package(asked, buy, on_sale, f"{listed_in}[{number}]"))
    return list(buy.packages[first:])
