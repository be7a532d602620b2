"""Proposals through `get_products`, as every release has them."""

from adcp_http import AdcpError, Context, Json, Proposal
from adcp_http.seller.catalogue import briefs
from adcp_http.seller.catalogue.discovery import Discovery
from adcp_http.seller.proposals import revising
from adcp_http.seller.proposals.accepting import has_open_dates
from adcp_http.seller.proposals.negotiation import Negotiation
from adcp_http.seller.proposals.planning import CANDIDATES, NoPlan
from adcp_http.seller.refusals import require_few, require_short_query

_MOST_NAMED = 25
_CRITERIA_SINCE_3_2 = ("targeting_overlay", "required_overlay_support")
_AS_SENT = {"offer_filters": "filters", "policy_ids": "required_policies"}


class Searching:
    def __init__(self, discovery: Discovery, negotiation: Negotiation) -> None:
        self._discovery = discovery
        self._negotiation = negotiation

    async def get_products(self, request: Json, ctx: Context) -> Json:
        if any(change["scope"] == "proposal" for change in request.get("refine") or ()):
            return await self._refine(request, ctx)
        reply = await self._discovery.get_products(request, ctx)
        if ctx.account and _asks_for_a_plan(request) and ctx.auth_info and reply.get("products"):
            reply |= await self._plans(request, reply["products"], ctx)
        return reply

    async def _plans(self, request: Json, products: list[Json], ctx: Context) -> Json:
        if not (brand := request.get("brand") or ctx.account.get("brand")):
            return {}
        criteria = _criteria(request, ctx)
        among = [each["product_id"] for each in products[:CANDIDATES]]
        try:
            revising.check_criteria(criteria, "criteria")
        except AdcpError as error:
            return _no_plan(error.message)
        try:
            made = await self._negotiation.propose(
                ctx, brand, request["brief"], criteria, among=among
            )
        except NoPlan as why:
            return _no_plan(str(why))
        return {"proposals": list(map(_shown, made)), "cache_scope": "account"}

    async def _refine(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "refine")
        changes, book = request["refine"], self._negotiation.book
        finalizing = [change.get("action") == "finalize" for change in changes]
        if any(finalizing) and not all(finalizing):
            message = "finalize must come alone: refine first, then finalize in another call"
            raise AdcpError("INVALID_REQUEST", message, field=f"refine[{finalizing.index(False)}]")
        named = {n: change for n, change in enumerate(changes) if change["scope"] == "proposal"}
        require_few(_MOST_NAMED, len(named), "proposals", field="refine")
        others = [change for change in changes if change["scope"] != "proposal"]
        proposals, outcomes = {}, {}
        for number, change in named.items():
            field = f"refine[{number}].proposal_id"
            source = await book.require(ctx, change["proposal_id"], field)
            if source.media_buy_id or source.status not in ("draft", "committed"):
                message = f"That proposal is {source.status}, and cannot be refined here"
                raise AdcpError("INVALID_STATE", message, field=field)
            result, outcome = await self._change(ctx, source, change, others, field)
            if result and (unread := _not_planned_for(request, result, ctx)):
                note = f"It does not follow this call's {unread}: send a brief for a new plan"
                outcome["notes"] = ". ".join(filter(None, [outcome.get("notes"), note]))
                outcome["status"] = "unable" if outcome["status"] == "unable" else "partial"
            outcomes[number] = {"scope": "proposal", "proposal_id": source.proposal_id} | outcome
            if result:
                proposals[result.proposal_id] = result

        reply: Json = {"products": [], "refinement_applied": []}
        if others or not proposals:
            reply |= await self._discovery.get_products(request | {"refine": others}, ctx)
        rest = iter(reply["refinement_applied"])
        planned = await self._negotiation.products(ctx, list(proposals.values()))
        ids = {each["product_id"] for each in planned}
        return reply | {
            "cache_scope": "account",
            "products": planned + [p for p in reply["products"] if p["product_id"] not in ids],
            "proposals": list(map(_shown, proposals.values())),
            "refinement_applied": [outcomes.get(n) or next(rest) for n in range(len(changes))],
        }

    async def _change(
        self, ctx: Context, source: Proposal, change: Json, others: list[Json], field: str
    ) -> tuple[Proposal | None, Json]:
        negotiation, applied = self._negotiation, {"status": "applied"}
        if change.get("action") == "omit":
            return None, applied
        if change.get("action") == "finalize":
            firm = await negotiation.book.finalize(ctx, source, field, in_place=True)
            unread = {"status": "partial", "notes": "finalize changes no terms: ask was not read"}
            return firm, unread if "ask" in change else applied
        products = {
            each["product_id"]: each.get("action", "include")
            for each in others
            if each["scope"] == "product" and each.get("action") != "more_like_this"
        }
        if source.is_held and not products and "ask" not in change:
            return source, applied
        asked = {"ask": change.get("ask", ""), "product_changes": products}
        revision = await negotiation.revise(ctx, source, asked)
        if revision.problem:
            return source, {"status": "unable", "notes": revision.problem}
        terms, notes = revision.drafts[0][0], [revision.note]
        if unmet := revising.unmet_changes(asked, terms):
            notes.append(f"Not free, or not priced to fit: {', '.join(unmet)[:500]}")
        if terms != source.commercial_terms or source.has_expired:
            [source] = await negotiation.keep(ctx, source, revision)
        said = ". ".join(filter(None, notes))
        return source, {"status": "partial", "notes": said} if said else applied


def _asks_for_a_plan(request: Json) -> bool:
    if not request.get("brief") or "cursor" in request.get("pagination", ()):
        return False
    has_limit = "max" in request.get("filters", {}).get("budget_range", ())
    return has_limit or briefs.budget_of(request["brief"]) is not None


def _criteria(request: Json, ctx: Context) -> Json:
    # A list among the filters is in the wrong place, as the search has said.
    filters = {k: v for k, v in request.get("filters", {}).items() if k != "property_list"}
    criteria = {"offer_filters": filters}
    if ctx.adcp_version >= "3.2":
        criteria |= {name: request[name] for name in _CRITERIA_SINCE_3_2 if name in request}
    if listed := request.get("property_list"):
        # An order by proposal_id has no packages in which to target it.
        is_taken = "property_list" in criteria.get("targeting_overlay", ())
        place = "offer_filters" if is_taken else "targeting_overlay"
        criteria[place] = criteria.get(place, {}) | {"property_list": listed}
    if "required_policies" in request:
        criteria["policy_ids"] = request["required_policies"]
    return criteria


def _not_planned_for(request: Json, proposal: Proposal, ctx: Context) -> str:
    """The fields of a refining call that ask for other criteria than the plan has."""
    planned = proposal.state["plan"].get("criteria", {})
    asked = _criteria(request, ctx)
    names = (name for name, value in asked.items() if value and value != planned.get(name))
    sent = (_AS_SENT.get(name, name) for name in names)
    return " and ".join(name if name in request else "property_list" for name in sent)


def _no_plan(why: str) -> Json:
    return {"incomplete": [{"scope": "proposals", "description": f"No plan was made: {why}"}]}


def _shown(proposal: Proposal) -> Json:
    return proposal.as_allocations(with_dates=not has_open_dates(proposal))
