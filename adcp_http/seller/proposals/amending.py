"""Proposals that change or cancel the media buy which an earlier proposal made."""

import math

from adcp_http import AdcpError, Json, Proposal
from adcp_http.seller import clock
from adcp_http.seller.catalogue.products import CatalogueView
from adcp_http.seller.currencies import is_sign_of
from adcp_http.seller.media_buys import replies
from adcp_http.seller.media_buys.buys import Buy
from adcp_http.seller.media_buys.changes import Changes
from adcp_http.seller.proposals import asks, revising
from adcp_http.seller.proposals.planning import RELEASE, impressions_for, is_counted
from adcp_http.seller.proposals.revising import Revision

_LONGEST_REASON = 500


def revise(asked: Json, source: Proposal, buy: Buy, on_sale: CatalogueView) -> Revision:
    """Only the total and the end can change. A draft's state has the update that it stands for."""
    revision = Revision()
    if asked.get("change_kind") == "cancellation":
        reason = {"cancellation_reason": asked["ask"][:_LONGEST_REASON]} if "ask" in asked else {}
        update: Json = {"canceled": True, **reason}
    elif "criteria" in asked:
        return Revision(problem="criteria cannot change a media buy: use control_media_buy")
    else:
        earlier = source.state.get("update", {}) if source.status != "accepted" else {}
        update = _amended({k: v for k, v in earlier.items() if "cancel" not in k}, asked, buy)
        revision.not_understood = update.pop("not_understood")
    try:
        after = preview(buy, update, on_sale)
        if goals := _new_goals(buy, after, "impressions" in asked.get("constraints", ())):
            after = preview(buy, update := update | {"packages": goals}, on_sale)
    except AdcpError as error:
        return Revision(problem=error.message)
    terms = replies.commercial_terms(after, source.commercial_terms["brand"])
    if update.get("canceled"):
        why = {"reason": update["cancellation_reason"]} if "ask" in asked else {}
        terms["cancellation_terms"] = {"effective_at": clock.now(), **why}
    revision.drafts.append((terms, {"update": update}))
    return revision


def require_unchanged(buy: Buy, proposal: Proposal) -> None:
    if buy.revision != proposal.base_revision and not buy.has_ended:
        message = "The media buy has changed since this proposal was made: refine it again"
        raise AdcpError("CONFLICT", message, field="proposal_id")


def preview(buy: Buy, update: Json, on_sale: CatalogueView) -> Buy:
    buy.require_changeable({})
    Changes(after := buy.copy(), on_sale, RELEASE, waited=False).update(update)
    return after


def _amended(update: Json, asked: Json, buy: Buy) -> Json:
    amount = update.get("total_budget", {}).get("amount", buy.total_budget)
    end, left = update.get("end_time", buy.end_time), []
    for step in asks.read(asked.get("ask", "")):
        if step.action == "budget" and (not step.thing or is_sign_of(step.thing, buy.currency)):
            amount = step.number
        elif step.action == "extend":
            end = clock.later(end, days=step.days)
        else:
            left.append(step.words)
    constraints = asked.get("constraints", {})
    if "impressions" in constraints:
        amount = max(amount, _total_for(constraints["impressions"]["min"], buy))
    amount = revising.within(amount, constraints.get("total_budget", {}))
    return {
        "total_budget": {"amount": amount, "currency": buy.currency},
        "end_time": max(end, revising.flight_bounds(constraints.get("flight", {}))[1]),
        "not_understood": left,
    }


def _total_for(impressions: float, buy: Buy) -> float:
    """What buys that many with each package's share as it is. 0 if that cannot be known."""
    if not all(is_counted(each.terms.price) for each in buy.open_packages):
        return 0
    bought = sum(impressions_for(each.budget, each.terms.price) for each in buy.open_packages)
    # One more covers the rounding of each share.
    needed = math.ceil(buy.total_budget * min(impressions, 1e18) / max(bought, 1)) + 1
    return needed if bought < impressions else min(needed, buy.total_budget)


def _new_goals(before: Buy, after: Buy, is_asked: bool) -> list[Json]:
    """A package's impressions follow its budget. If any do, each package must be named."""
    if after.has_ended or not (is_asked or after.budget != before.budget):
        return []
    named: list[Json] = []
    for each in after.open_packages:
        named.append({"package_id": each.package_id, "budget": each.budget})
        if is_counted(each.terms.price) and (is_asked or each.impressions):
            named[-1]["impressions"] = impressions_for(each.budget, each.terms.price)
    return named if any("impressions" in each for each in named) else []
