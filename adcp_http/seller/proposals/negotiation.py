"""Drafts proposals, revises them, and holds their stock. Both families of tools come here."""

from contextlib import suppress

from msgspec import convert, to_builtins
from msgspec.structs import replace

from adcp_http import AccountBook, AdcpError, Context, InventoryLists, Json, Proposal, ProposalBook
from adcp_http.seller import clock
from adcp_http.seller.catalogue.inventory import ListFilter
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import SEEDED_PRODUCTS, CatalogueView
from adcp_http.seller.commitments import Commitments
from adcp_http.seller.media_buys import buys, placing
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.proposals import amending, revising
from adcp_http.seller.proposals.planning import NoPlan, Plan, Planner, brand_key, order_of
from adcp_http.seller.proposals.revising import Reviser, Revision
from adcp_http.seller.stock.reservations import Stock, capacity_in
from adcp_http.seller.stock.spans import DAY

_BRIEF_KEPT = 4000
_LONGEST_NAME = 200


class Negotiation:
    """A proposal's state has its `plan`, or the `update` that it would make to a buy.

    `replaces` is the held proposal that it was revised from. Once it is held itself, `products`
    has them as they were priced, `runs_on` what its lists left of each, and `approved_at` is when
    the publisher said yes in advance.
    """

    def __init__(
        self,
        catalogue: LiveCatalogue,
        lists: InventoryLists,
        stock: Stock,
        commitments: Commitments,
        hold_hours: float,
    ) -> None:
        self._lists = lists
        self.book = ProposalBook(
            hold=self._hold, release=self._release, hold_seconds=hold_hours * 3600
        )
        self._catalogue = catalogue
        self._stock = stock
        self._commitments = commitments

    async def on_sale(self, ctx: Context, proposal: Proposal | None = None) -> CatalogueView:
        """A call that names only a proposal has no account to say that it is a test."""
        view = await CatalogueView.of(self._catalogue, ctx)
        if proposal and proposal.sandbox and not ctx.sandbox:
            seeded = [p async for p in ctx.store.each(SEEDED_PRODUCTS) if p["pricing_options"]]
            return CatalogueView(view.catalogue, seeded, view.rates)
        return view

    async def products(self, ctx: Context, proposals: list[Proposal]) -> list[Json]:
        """Those that the proposals name, at a held one's own prices."""
        found: dict[str, Json] = {}
        views = {each.sandbox: each for each in proposals}
        on_sale = {mode: await self.on_sale(ctx, each) for mode, each in views.items()}
        for proposal in proposals:
            agreed, view = proposal.state.get("products"), on_sale[proposal.sandbox]
            lists = None
            if not agreed and "plan" in proposal.state and ctx.adcp_version >= "3.2":
                lists = await self._lists_in(ctx, view, proposal.state["plan"]["criteria"])
            for product in agreed or _products(proposal, view):
                if lists:
                    product = product | {"list_applications": lists.receipts(product)}
                found.setdefault(product["product_id"], product)
        return list(found.values())

    async def propose(
        self,
        ctx: Context,
        brand: Json,
        brief: str,
        criteria: Json,
        *,
        among: list[str] | None = None,
        opportunity_id: str | None = None,
    ) -> list[Proposal]:
        """A plan across the best matches, and one with only the very best. Raises `NoPlan`."""
        lists = await self._lists_in(ctx, on_sale := await self.on_sale(ctx), criteria)
        planner = Planner(on_sale, self._stock, sandbox=ctx.sandbox, lists=lists)
        plan = Plan(brand=brand_key(brand), brief=brief[:_BRIEF_KEPT], criteria=criteria)
        if among is None:
            among = planner.search(plan, brief, criteria.get("product_ids"))
        planner.take_dates(plan)
        planner.take_budget(plan, among, ctx.account or {})
        await planner.choose(plan, among)
        plans = [plan]
        if len(plan.weights) > 1 and "product_ids" not in criteria:
            plans.append(replace(plan, weights={next(iter(plan.weights)): 1}))
        return [
            await self._draft(
                ctx, *await _priced(planner, each), planner.on_sale, opportunity_id=opportunity_id
            )
            for each in plans
        ]

    async def revise(self, ctx: Context, source: Proposal, asked: Json) -> Revision:
        """Stores nothing: `keep` does."""
        on_sale = await self.on_sale(ctx, source)
        if source.media_buy_id:
            if (buy := await buys.read(ctx.store, source.media_buy_id)) is None:
                return Revision(problem="Its media buy is gone")
            return amending.revise(asked, source, buy, on_sale)
        plan, revision = convert(source.state["plan"], Plan), Revision()
        lists = await self._lists_in(ctx, on_sale, plan.criteria | asked.get("criteria", {}))
        own_hold = _own_hold(source) or ""
        planner = Planner(
            on_sale, self._stock, sandbox=source.sandbox, own_hold=own_hold, lists=lists
        )
        plan.budget = plan.budget or source.commercial_terms["total_budget"]["amount"]
        try:
            revision.not_understood = await Reviser(planner, plan).apply(asked)
            revision.drafts.append(await _priced(planner, plan))
        except NoPlan as why:
            return Revision(problem=str(why))
        for other in revising.leanings(plan):
            if len(revision.drafts) >= asked.get("alternatives", {}).get("count", 1):
                break
            with suppress(NoPlan):
                draft = await _priced(planner, other)
                if all(_budgets(draft[0]) != _budgets(terms) for terms, _ in revision.drafts):
                    revision.drafts.append(draft)
        return revision

    async def keep(self, ctx: Context, source: Proposal, revision: Revision) -> list[Proposal]:
        on_sale, held = await self.on_sale(ctx, source), _own_hold(source)
        replaces = {"replaces": held} if held else {}
        return [
            await self._draft(ctx, terms, state | replaces, on_sale, parent=source)
            for terms, state in revision.drafts
        ]

    async def _lists_in(
        self, ctx: Context, on_sale: CatalogueView, criteria: Json
    ) -> ListFilter | None:
        filters = criteria.get("offer_filters", {})
        return await on_sale.catalogue.inventory.filter_for(
            self._lists, ctx, filters, criteria, "criteria.offer_filters.", "criteria."
        )

    async def _draft(
        self,
        ctx: Context,
        terms: Json,
        state: Json,
        on_sale: CatalogueView,
        *,
        parent: Proposal | None = None,
        opportunity_id: str | None = None,
    ) -> Proposal:
        if parent and parent.media_buy_id:
            buy, cancels = (
                await buys.require(ctx, parent.media_buy_id),
                "canceled" in state["update"],
            )
            return await self.book.draft(
                ctx,
                terms,
                name=f"{'Cancellation' if cancels else 'Amendment'} of {buy.media_buy_id}",
                description="It takes effect when it is accepted, unless the buy has changed.",
                state=state,
                parent=parent,
                kind="media_buy_cancellation" if cancels else "media_buy_update",
                base_revision=buy.revision,
            )
        names = [(on_sale.get(p["product_id"]) or {}).get("name", "") for p in terms["purchases"]]
        return await self.book.draft(
            ctx,
            terms,
            name=" + ".join(names)[:_LONGEST_NAME].strip() or "Plan",
            description=_description(convert(state["plan"], Plan), terms),
            state=state,
            parent=parent,
            opportunity_id=opportunity_id,
        )

    async def _hold(self, proposal: Proposal, ctx: Context) -> None:
        """Stock and credit are asked just as for an order that waits."""
        account = await AccountBook.get(ctx.store, proposal.account_id or "")
        if account and account["status"] != "active":
            raise AdcpError("INVALID_STATE", f"The account is {account['status']}")
        on_sale = await self.on_sale(ctx, proposal)
        before, after = await self._as_it_would_be(ctx, proposal, on_sale)
        proposal.state["products"] = _products(proposal, on_sale)
        if not before and any(runs_on := list(map(placing.runs_on, after.packages))):
            proposal.state["runs_on"] = runs_on
        catalogue, starts_now = on_sale.catalogue, proposal.commercial_terms["start_time"] == "asap"
        if starts_now and any(capacity_in(catalogue, p.product_id or "") for p in after.packages):
            # Tomorrow the same impressions would have to fit into fewer days than are held.
            tonight = clock.start_of(catalogue.today + DAY, catalogue.publisher.zone)
            proposal.expires_at = min(proposal.expires_at, tonight)
        held = ctx.shared, proposal.principal, proposal.proposal_id, before, after
        try:
            await self._commitments.begin_waiting(*held, proposal.expires_at)
        except AdcpError as error:
            earlier = await self.book.get(ctx.store, proposal.state.get("replaces", ""))
            if error.code != "PRODUCT_UNAVAILABLE" or not (earlier and earlier.is_held):
                raise
            why = f"Its stock went to {proposal.proposal_id}"
            await self.book.decline(ctx, earlier, "selected_alternative", why)
            await self._commitments.begin_waiting(*held, proposal.expires_at)

    async def _as_it_would_be(
        self, ctx: Context, proposal: Proposal, on_sale: CatalogueView
    ) -> tuple[Buy | None, Buy]:
        if proposal.media_buy_id:
            buy = await buys.require(ctx, proposal.media_buy_id)
            amending.require_unchanged(buy, proposal)
            return buy, amending.preview(buy, proposal.state["update"], on_sale)
        for each in proposal.commercial_terms["purchases"]:
            product = on_sale.get(each["product_id"])
            if not product or each["pricing"] not in product["pricing_options"]:
                message = f"The price of {each['product_id']} has changed: refine the proposal"
                raise AdcpError("PROPOSAL_EXPIRED", message)
        order = order_of(proposal)
        buy = Planner(on_sale, self._stock, sandbox=proposal.sandbox).preview(order)
        await placing.apply(self._lists, ctx, on_sale, buy.packages, order, "packages")
        return None, buy

    async def _release(self, proposal: Proposal, ctx: Context) -> None:
        if not proposal.sandbox:
            await self._stock.release(ctx.shared, proposal.proposal_id)


async def _priced(planner: Planner, plan: Plan) -> tuple[Json, Json]:
    return await planner.terms(plan), {"plan": to_builtins(plan)}


def _own_hold(source: Proposal) -> str | None:
    if source.status == "committed":
        return source.proposal_id
    return source.successor_id or source.state.get("replaces")


def _budgets(terms: Json) -> list[float]:
    return [each["budget"] for each in terms["purchases"]]


def _products(proposal: Proposal, on_sale: CatalogueView) -> list[Json]:
    ids = dict.fromkeys(each["product_id"] for each in proposal.commercial_terms["purchases"])
    return list(filter(None, map(on_sale.get, ids)))


def _description(plan: Plan, terms: Json) -> str:
    total = terms["total_budget"]
    words = f"{total['amount']:,.2f} {total['currency']} from {plan.start_time} to {plan.end_time}."
    if plan.budget is None:
        words += " No budget was named, so this is a trial's."
    elif total["amount"] < plan.budget - 1:
        words += " These products can take no more of the budget on those dates."
    if plan.impressions:
        words += f" Its budget and shares are set to buy {plan.impressions:,.0f} impressions."
    if not plan.has_dates:
        words += " The dates are our suggestion: yours go in the filters' start_date and end_date."
    if "targeting_overlay" not in plan.criteria:
        words += " It has no targeting: the brief's words only choose the products."
    return words
