"""Turns a held proposal into a media buy, or into a change of one, at exactly its terms."""

from functools import partial

from adcp_http import AdcpError, Context, Json, Proposal, ProposalBook
from adcp_http.seller import clock
from adcp_http.seller.booking import Agreed, Booking
from adcp_http.seller.catalogue.live import LiveCatalogue
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.media_buys import buys, replies
from adcp_http.seller.proposals import amending
from adcp_http.seller.proposals.planning import brand_key, order_of
from adcp_http.seller.refusals import refuse_unsupported

_CHECKED = ("proposal_id", "proposal_terms_digest", "io_acceptance", "total_budget")
_NEW_TERMS = ("invoice_recipient", "daily_budget_cap")


class Accepting:
    """As with `Booking`, each tool also carries out its own task on approval."""

    def __init__(self, book: ProposalBook, booking: Booking, catalogue: LiveCatalogue) -> None:
        self._book = book
        self._booking = booking
        self._catalogue = catalogue

    async def create_media_buy(self, request: Json, ctx: Context) -> Json:
        if "proposal_id" not in request:
            return await self._booking.create_media_buy(request, ctx)
        proposal = await self._book.to_accept(request, ctx)
        if proposal.media_buy_id:
            message = "That proposal changes a media buy: use accept_proposal"
            raise AdcpError("INVALID_REQUEST", message, field="proposal_id")
        _take_dates(proposal, request)
        if (brand := brand_key(request["brand"])) != proposal.commercial_terms["brand"]:
            _change(proposal, {"brand": brand})
        return await self._accept(request, ctx, proposal, "create_media_buy")

    async def accept_proposal(self, request: Json, ctx: Context) -> Json:
        proposal = await self._book.to_accept(request, ctx)
        return await self._accept(request, ctx, proposal, "accept_proposal")

    async def release(self, request: Json, ctx: Context) -> None:
        await self._booking.release(request, ctx)
        await self._book.rejected(request, ctx)

    async def _accept(self, request: Json, ctx: Context, proposal: Proposal, tool: str) -> Json:
        on_sale = CatalogueView(await self._catalogue.current(), proposal.state["products"])
        is_approved = "approved_at" in proposal.state and request.keys().isdisjoint(_NEW_TERMS)
        agreed = Agreed(proposal.to_json(), on_sale, is_approved, proposal.state.get("runs_on"))
        order = order_for(request, proposal)
        if proposal.media_buy_id:
            refuse_unsupported(request, ["purchase_order_ref"])
            if not ctx.task_id:
                amending.require_unchanged(await buys.require(ctx, proposal.media_buy_id), proposal)
            reply = await self._booking.update(order, ctx, replies.accept_proposal, tool, agreed)
        else:
            is_compact = tool == "accept_proposal"
            shown = (
                replies.accept_proposal if is_compact else partial(replies.create_media_buy, ctx)
            )
            reply = await self._booking.create(order, ctx, on_sale, shown, tool, agreed)
        if reply.get("status") != "submitted" and "plan" in proposal.state:
            proposal.state["plan"]["criteria"] = {}  # Their lists' tokens have done their work.
        await self._book.accepted(ctx, proposal, reply)
        return reply


def order_for(request: Json, proposal: Proposal) -> Json:
    """The request as `create_media_buy` or `update_media_buy` would have it."""
    order = {name: value for name, value in request.items() if name not in _CHECKED}
    if proposal.media_buy_id:
        target = {"media_buy_id": proposal.media_buy_id, "revision": proposal.base_revision}
        update: Json = proposal.state["update"]
        return order | update | target
    if "purchase_order_ref" in request:
        order["po_number"] = request["purchase_order_ref"]
    brand = {"brand": request["brand"]} if "brand" in request else {}
    return {"name": proposal.name} | order | order_of(proposal) | brand


def has_open_dates(proposal: Proposal) -> bool:
    """`get_products` shows no dates but the buyer's own, so others are agreed only by digest."""
    is_digested = proposal.status != "draft" and not proposal.io_id
    return not is_digested and not proposal.state["plan"].get("has_dates")


def _take_dates(proposal: Proposal, request: Json) -> None:
    terms = proposal.commercial_terms
    asked = {name: clock.in_utc(request[name], name) for name in ("start_time", "end_time")}
    flight = asked | ({"start_time": "asap"} if request["start_time"] == "asap" else {})
    # An insertion order gives "asap" as the moment when the plan was made.
    starts = terms["start_time"], terms["purchases"][0]["start_time"]
    if flight["start_time"] in starts and flight["end_time"] == terms["end_time"]:
        return
    if not has_open_dates(proposal):
        field = "end_time" if flight["start_time"] in starts else "start_time"
        message = f"The proposal is for {terms['start_time']} to {terms['end_time']}: send those"
        raise AdcpError("TERMS_REJECTED", message, field=field)
    purchases = [each | asked for each in terms["purchases"]]
    _change(proposal, flight | {"purchases": purchases})
    proposal.description = "The buyer chose the dates on acceptance."


def _change(proposal: Proposal, left_open: Json) -> None:
    """The publisher has not seen these terms, so an approval in advance does not cover them."""
    proposal.commercial_terms = proposal.commercial_terms | left_open
    proposal.state.pop("approved_at", None)
