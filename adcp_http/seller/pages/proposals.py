"""Proposals: what buyers have had held, and what became of it."""

from starlette.responses import Response

from adcp_http import Json, Proposal
from adcp_http.console import Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.media_buys.orders import LONGEST_REASON
from adcp_http.seller.pages import TEMPLATES
from adcp_http.seller.pages.wording import Wording
from adcp_http.seller.proposals import publishing

pages = Pages(TEMPLATES)

_TABS = {
    "": "All",
    "committed": "Held or expired",
    "submitted": "Waiting for you",
    "accepted": "Accepted",
    "declined": "Declined",
    "rejected": "Not approved",
    "withdrawn": "Withdrawn",
}
_BADGES = {
    "committed": ("Held", "info"),
    "submitted": ("Waiting for you", "warning"),
    "accepted": ("Accepted", "success"),
    "declined": ("Declined", "neutral"),
    "rejected": ("Not approved", "neutral"),
    "withdrawn": ("Withdrawn", "neutral"),
}


@pages.page("/proposals", nav="Proposals", icon="list")
async def listed(visit: Visit[Seller]) -> Response:
    status, buyer = visit.query.get("status"), visit.query.get("buyer", "").strip()
    page = await publishing.search(visit.server, status=status, buyer=buyer, **visit.paging)
    rows, say = list(map(_described, page)), await Wording.of(visit)
    return visit.render("seller/proposals.html", page=page, rows=rows, tabs=_TABS, say=say)


@pages.page("/proposals/{id}")
async def one(visit: Visit[Seller], id: str) -> Response:
    shown = _described(await publishing.find(visit.server, id))
    say = await Wording.of(visit)
    return visit.render("seller/proposal.html", **shown, say=say, longest_reason=LONGEST_REASON)


@pages.action("/proposals/{id}/approve")
async def approve(visit: Visit[Seller], id: str) -> Response:
    visit.confirm(
        "Approve this proposal in advance?",
        "If the buyer accepts it as it is, the order is booked without asking you again.",
        button="Yes, approve it",
        danger=False,
    )
    await publishing.approve(visit.server, id)
    return visit.done("Approved. It is now for the buyer to accept it")


@pages.action("/proposals/{id}/withdraw")
async def withdraw(visit: Visit[Seller], id: str) -> Response:
    reason = visit.field("reason", required=True)
    visit.confirm(
        "Withdraw this proposal?",
        f"Its stock is on sale again. If the buyer tries to accept it, it is told: “{reason}”",
        button="Yes, withdraw it",
    )
    await publishing.withdraw(visit.server, id, reason)
    return visit.done("Withdrawn. To keep its days from all buyers, block them under Stock")


def _described(proposal: Proposal) -> Json:
    terms, purchases = proposal.commercial_terms, proposal.commercial_terms["purchases"]
    runs_on = proposal.state.get("runs_on") or [{}] * len(purchases)
    return {
        "proposal": proposal,
        "badge": ("Expired", "neutral") if proposal.has_expired else _BADGES[proposal.status],
        "would_wait": publishing.would_wait(proposal),
        "total": terms["total_budget"],
        "flight": terms | {"start_time": min(each["start_time"] for each in purchases)},
        "packages": [_as_package(each) | on for each, on in zip(purchases, runs_on, strict=True)],
    }


def _as_package(purchase: Json) -> Json:
    """With the fields that `Wording` reads of an order's."""
    price: Json = purchase["pricing"]
    rate = price.get("fixed_price", price.get("floor_price", 0))
    return {
        **purchase,
        **price,
        **price.get("parameters", {}),
        "price": rate,
        "terms": {"price": price},
    }
