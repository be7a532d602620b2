"""AdCP 3.2's `request_proposals` and `refine_proposals`, and the tests' scenario for them."""

from adcp_http import AdcpError, Context, Json, Proposal
from adcp_http.seller.catalogue.discovery import as_offer
from adcp_http.seller.proposals import revising
from adcp_http.seller.proposals.negotiation import Negotiation
from adcp_http.seller.proposals.planning import NoPlan
from adcp_http.seller.refusals import require_short_query
from adcp_http.seller.scenarios import prepared

PROPOSAL_CAPABILITIES = {
    "supports_proposals": True,
    "proposal_refinement": {
        "supported_dimensions": revising.DIMENSIONS,
        "max_alternatives": revising.MOST_ALTERNATIVES,
    },
}


class ProposalTools:
    def __init__(self, negotiation: Negotiation) -> None:
        self._negotiation = negotiation
        self._book = negotiation.book

    async def request_proposals(self, request: Json, ctx: Context) -> Json:
        require_short_query(request, "brief")
        revising.check_criteria(criteria := request.get("criteria", {}), "criteria")
        try:
            made = await self._negotiation.propose(
                ctx,
                request.get("brand") or request["account"]["brand"],
                request["brief"],
                criteria,
                opportunity_id=request.get("opportunity", {}).get("opportunity_id"),
            )
        except NoPlan as why:
            ctx.discard_writes()
            return {"outcome": "rejected", "reason": str(why)}
        shown = [each.to_json() for each in made]
        return {"outcome": "proposed", "proposals": shown} | await self._offers(ctx, made)

    async def refine_proposals(self, request: Json, ctx: Context) -> Json:
        refinements = request["refinements"]
        if len({each["proposal_id"] for each in refinements}) < len(refinements):
            raise AdcpError("VALIDATION_ERROR", "Name each proposal once", field="refinements")
        for number, asked in enumerate(refinements):
            revising.check(asked, f"refinements[{number}]")
        results, made = [], []
        for number, asked in enumerate(refinements):
            field = f"refinements[{number}].proposal_id"
            if source := await self._book.get(ctx.store, asked["proposal_id"]):
                step = self._finalize if asked["action"] == "finalize" else self._revise
                result, proposals = await step(ctx, source, asked, field)
            else:
                result, proposals = _unable("source_unavailable", "There is no such proposal"), []
            results.append({"source_proposal_id": asked["proposal_id"]} | result)
            made += proposals
            if asked["action"] == "finalize" and not proposals:
                ctx.discard_writes()
                return {"results": _aborted(refinements, results[-1]), "products": []}
        return {"results": results} | await self._offers(ctx, made)

    async def compact_product_lifecycle_probe(self, params: Json, ctx: Context) -> Json:
        if params["operation"] == "prepare":
            return prepared(await self._negotiation.on_sale(ctx), params["product_id"])
        if (proposal := await self._book.get(ctx.store, params["proposal_id"])) is None:
            raise AdcpError("REFERENCE_NOT_FOUND", "There is no such proposal")
        due = proposal.expires_at
        await self._book.expire(ctx, proposal)
        expired = {"proposal_id": proposal.proposal_id, "target_time": due}
        return {"simulated": expired | {"expiry_processed": True}}

    async def _finalize(
        self, ctx: Context, source: Proposal, asked: Json, field: str
    ) -> tuple[Json, list[Proposal]]:
        try:
            firm = await self._book.finalize(ctx, source, field)
        except AdcpError as error:
            if error.code in ("INVALID_STATE", "SERVICE_UNAVAILABLE"):
                raise
            is_stale = error.code in ("PROPOSAL_EXPIRED", "CONFLICT")
            return _unable(
                "source_unavailable" if is_stale else "hold_unavailable", error.message
            ), []
        return {"outcome": "finalized", "proposal": firm.to_json()}, [firm]

    async def _revise(
        self, ctx: Context, source: Proposal, asked: Json, field: str
    ) -> tuple[Json, list[Proposal]]:
        if source.status in ("declined", "rejected", "submitted", "withdrawn"):
            message = f"That proposal is {source.status}, and cannot be revised"
            raise AdcpError("INVALID_STATE", message, field=field)
        if asked.get("change_kind") == "cancellation" and source.status != "accepted":
            message = "Only an accepted proposal has a media buy to cancel: decline this one"
            raise AdcpError("INVALID_STATE", message, field=field)
        revision = await self._negotiation.revise(ctx, source, asked)
        all_terms = [terms for terms, _ in revision.drafts]
        unmet = _unmet(asked, all_terms)
        if revision.problem or "unsatisfied_constraints" in unmet:
            code = "constraint_unsatisfiable" if unmet else "commercially_declined"
            return _unable(code, revision.problem or "No plan meets those constraints") | unmet, []
        made = await self._negotiation.keep(ctx, source, revision)
        result: Json = {"outcome": "revised", "proposals": [each.to_json() for each in made]}
        if unmet:
            code, why = "constraint_unsatisfiable", "Some products could not be changed as asked"
        elif len(made) < asked.get("alternatives", {}).get("count", 1):
            code, why = "alternatives_unavailable", "These products allow no more different plans"
        elif revision.note:
            code, why = "uninterpreted", ""
        else:
            return result, made
        why = ". ".join(filter(None, [why, revision.note]))
        return result | {"outcome": "partial", "reason_code": code, "reason": why} | unmet, made

    async def _offers(self, ctx: Context, proposals: list[Proposal]) -> Json:
        return {"products": list(map(as_offer, await self._negotiation.products(ctx, proposals)))}


def _unable(code: str, why: str) -> Json:
    return {"outcome": "unable", "reason_code": code, "reason": why}


def _aborted(refinements: list[Json], failure: Json) -> list[Json]:
    aborted = _unable("batch_aborted", "Another proposal of this call could not be finalized")
    ids = (each["proposal_id"] for each in refinements)
    return [
        failure if id == failure["source_proposal_id"] else {"source_proposal_id": id} | aborted
        for id in ids
    ]


def _unmet(asked: Json, all_terms: list[Json]) -> Json:
    """What some draft fails. With no draft, that is all that was asked."""
    constraints, changes = list(asked.get("constraints", ())), asked.get("product_changes", {})
    if all_terms:
        failed = {name for terms in all_terms for name in revising.unmet_constraints(asked, terms)}
        constraints, changes = sorted(failed), revising.unmet_changes(asked, all_terms[0])
    unmet = {"unsatisfied_constraints": constraints, "unsatisfied_product_changes": changes}
    return {name: value for name, value in unmet.items() if value}
