"""Puts the seller together: its settings, its tools, its test scenarios and what it declares."""

from pathlib import Path

from adcp_http import (
    AccountBook,
    AccountTerms,
    AdcpServer,
    BuyerIdentity,
    CapabilityChanges,
    Context,
    Governance,
    InventoryLists,
    JobContext,
    Json,
    TextList,
    beside_file,
    option,
)
from adcp_http.seller import scenarios, terms
from adcp_http.seller.booking import Booking
from adcp_http.seller.catalogue import adagents, matching
from adcp_http.seller.catalogue.discovery import Discovery
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.commitments import Commitments
from adcp_http.seller.creatives.listing import Listing
from adcp_http.seller.creatives.review import EVERY_BUYER, STATUS_CHANGED
from adcp_http.seller.creatives.syncing import Syncing
from adcp_http.seller.creatives.validating import Validating
from adcp_http.seller.credit import Credit
from adcp_http.seller.delivery import feedback, pacing, reports, webhooks
from adcp_http.seller.delivery.figures import AdServer
from adcp_http.seller.erasure import BuyerRecords
from adcp_http.seller.invoices import settling
from adcp_http.seller.media_buys import bids, directory, oversight, views
from adcp_http.seller.media_buys.lapsing import Lapsing
from adcp_http.seller.notices import PERIOD_SECONDS, NoticeOptions, Notices
from adcp_http.seller.proposals.accepting import Accepting
from adcp_http.seller.proposals.negotiation import Negotiation
from adcp_http.seller.proposals.searching import Searching
from adcp_http.seller.proposals.tools import PROPOSAL_CAPABILITIES, ProposalTools
from adcp_http.seller.scenarios import Seeding
from adcp_http.seller.stock.reservations import Stock


class SellerOptions(NoticeOptions):
    catalogue: Path | None = option(
        None,
        "MCP_CATALOGUE",
        "seller.catalogue",
        "The reference seller's [catalogue](catalogue.md), in TOML or JSON. Unset: the example.",
        anchor=beside_file,
    )
    trusted_buyers: TextList = option(
        (),
        "MCP_TRUSTED_BUYERS",
        "seller.trusted_buyers",
        "Buyers whose creatives run without [your review](creatives.md). `*` is every buyer.",
    )
    proposal_hold_hours: float = option(
        24,
        "MCP_PROPOSAL_HOLD_HOURS",
        "seller.proposal_hold_hours",
        "How long a finalised [proposal](proposals.md) keeps its prices and its stock.",
        gt=0,
        le=720,
    )


EXAMPLE_CATALOGUE = Path(__file__).with_name("catalogue.toml")
_SALES = {"guaranteed": "sales-guaranteed", "non_guaranteed": "sales-non-guaranteed"}


class Seller(AdcpServer):
    """A sales agent for the products of one catalogue file."""

    def __init__(
        self,
        options: SellerOptions | None = None,
        *,
        ad_server: AdServer | None = None,
        store: str | None = None,
    ) -> None:
        options = options or SellerOptions()
        path = options.catalogue or EXAMPLE_CATALOGUE
        self._trusted = frozenset(options.trusted_buyers)
        self.catalogue = LiveCatalogue(path, self)
        catalogue = self.catalogue.latest
        self.stock, self.credit = Stock(self, self.catalogue), Credit(self)
        self.commitments = Commitments(self.stock, self.credit)
        self.accounts = AccountBook(
            terms=self._granted_terms, agent_url=self._agent_url, events=[STATUS_CHANGED]
        )
        self.governance = Governance(self._agent_url, self.accounts, identify=self._identity)
        self.lists = InventoryLists()
        self.delivery = reports.Delivery(ad_server, self.catalogue)
        self.booking = Booking(
            self.catalogue,
            self.accounts,
            self.delivery,
            self.commitments,
            self._trusted,
            self.governance,
            self.lists,
        )
        self.proposals = Negotiation(
            self.catalogue, self.lists, self.stock, self.commitments, options.proposal_hold_hours
        )
        self.lapsing = Lapsing(self, self.catalogue, self.booking, self.commitments)
        super().__init__(
            catalogue.publisher.name,
            "1.0.0",
            resolve_account=self.accounts.resolve,
            store=store,
        )
        self.store_owner = "adcp_http.seller"  # The publisher's name is edited freely.
        self.well_known(adagents.NAME, self._adagents)
        self.tool(self.get_adcp_capabilities)
        self._register_tools()
        self._register_scenarios()
        self.add_pages("adcp_http.seller.pages.menu:PAGES")
        records = BuyerRecords(self, self.stock)
        self.buyers.before_erase(records.obstacles)
        self.buyers.on_export(records.export)
        self.buyers.on_erase(records.erase)
        self.notices = Notices(self, self.catalogue, options)
        if self.notices.are_on:
            self.every(seconds=PERIOD_SECONDS)(self.notices.send_notices)
        reporter = webhooks.Reporter(self.delivery, self.catalogue)
        self.every(seconds=webhooks.CHECK_EVERY_SECONDS)(reporter.send_delivery_reports)

    async def _agent_url(self) -> str:
        return (await self.catalogue.current()).agent_url

    async def _identity(self, ctx: Context) -> BuyerIdentity | None:
        assert ctx.auth_info
        return (await self.catalogue.recent_terms(ctx.auth_info.principal)).identity()

    def trusts(self, buyer: str) -> bool:
        """Whether the settings let its creatives run unreviewed, whatever its terms say."""
        return not self._trusted.isdisjoint((EVERY_BUYER, buyer))

    async def _granted_terms(self, ctx: Context) -> AccountTerms:
        agreed = await terms.read(ctx.shared, ctx.auth_info.principal if ctx.auth_info else "")
        return agreed.granted((await self.catalogue.current()).publisher)

    def _register_tools(self) -> None:
        discovery, booking = Discovery(self.catalogue, self.lists, self.stock), self.booking
        proposing = ProposalTools(self.proposals)
        accepting = Accepting(self.proposals.book, booking, self.catalogue)
        changes = CapabilityChanges(self.invoke, agent_url=self._agent_url)
        for tool in (
            Searching(discovery, self.proposals).get_products,
            discovery.list_creative_formats,
            accepting.create_media_buy,
            booking.update_media_buy,
            views.get_media_buys,
            Syncing(self.catalogue, self._trusted).sync_creatives,
            Listing(self.catalogue).list_creatives,
            Validating(self.catalogue).validate_input,
            self.delivery.get_media_buy_delivery,
            feedback.provide_performance_feedback,
            self.accounts.sync_accounts,
            self.accounts.list_accounts,
            changes.sync_agent_notification_configs,
            self.governance.sync_governance,
            discovery.list_products,
            booking.buy_products,
            booking.control_media_buy,
            proposing.request_proposals,
            proposing.refine_proposals,
            self.proposals.book.decline_proposals,
            accepting.accept_proposal,
        ):
            # All that they change is in the store, so any of them can safely be run again.
            if getattr(tool, "__self__", None) in (booking, accepting):
                approve = self.lapsing.approval(tool)
                self.tool(rerunnable=True, approve=approve, release=accepting.release)(tool)
            else:
                self.tool(rerunnable=True)(tool)
        self.every(seconds=60)(self.keep_orders_current)
        self.every(seconds=60)(changes.announce_capability_changes)
        self.every(seconds=pacing.CHECK_EVERY_SECONDS)(self.find_orders_behind)
        self.every(seconds=settling.CHECK_EVERY_SECONDS)(self.settle_buys)

    async def keep_orders_current(self, ctx: JobContext) -> None:
        await self.lapsing.end_lapsed()
        await directory.catch_up(self)

    async def find_orders_behind(self, ctx: JobContext) -> None:
        if await self.operators.exist():  # Only the console shows them.
            await pacing.find_behind(self)

    async def settle_buys(self, ctx: JobContext) -> None:
        await directory.catch_up(self)
        await settling.settle_buys(self, self)

    def _register_scenarios(self) -> None:
        seeding = Seeding(self.catalogue)
        for scenario in (
            self.accounts.force_account_status,
            self.accounts.seed_account,
            scenarios.force_media_buy_status,
            scenarios.force_creative_status,
            scenarios.query_provenance_audit_observations,
            scenarios.simulate_delivery,
            scenarios.simulate_budget_spend,
            seeding.seed_product,
            seeding.seed_pricing_option,
            seeding.seed_creative_format,
            seeding.seed_creative,
            seeding.seed_media_buy,
            seeding.compact_direct_buy_lifecycle_probe,
            ProposalTools(self.proposals).compact_product_lifecycle_probe,
        ):
            self.compliance.scenario(scenario)

    async def _adagents(self) -> Json:
        return adagents.document(await self.catalogue.current())

    async def get_adcp_capabilities(self, request: Json, ctx: Context) -> Json:
        catalogue = await self.catalogue.current()
        return await self.governance.capabilities(ctx, oversight.TOOLS) | {
            "specialisms": [
                *(_SALES[each] for each in catalogue.delivery_types),
                "sales-proposal-mode",
                "governance-aware-seller",
            ],
            "account": {
                **self.accounts.capabilities,
                "supported_account_currency_modes": ["per_media_buy"],
                "timezone": {
                    "mode": "seller_fixed",
                    "fixed_timezone": catalogue.publisher.timezone,
                },
                "sandbox": True,
            },
            "media_buy": {
                "supported_pricing_models": catalogue.pricing_models,
                "buying_modes": ["brief", "wholesale", "refine"],
                "creative_approval_mode": "auto_approve"
                if EVERY_BUYER in self._trusted or ctx.sandbox_caller
                else "require_human",
                "budget_capping": {
                    "supported_scopes": ["media_buy", "package"],
                    "supported_periods": ["day"],
                    "timezone_basis": "fixed",
                    "fixed_timezone": catalogue.publisher.timezone,
                },
                **PROPOSAL_CAPABILITIES,
                "governance_aware": True,
                "propagation_surfaces": ["snapshot"],
                "features": matching.FEATURES
                | ({"bidding_policy": bids.POLICIES} if ctx.adcp_version >= "3.2" else {}),
                "execution": {
                    "targeting": matching.declared_targeting(catalogue.index, ctx.adcp_version)
                },
                "portfolio": catalogue.portfolio,
            },
            "creative": {"has_creative_library": True},
            "wholesale_feed_versioning": {"supported": True},
        }
