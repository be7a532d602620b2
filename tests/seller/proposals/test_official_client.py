from uuid import uuid4

import pytest

from tests.seller.proposals.negotiator import budgets
from tests.seller.test_served import PATIENT
from tests.support.official_client import official_client
from tests.support.samples import ACCOUNT
from tests.support.worker import Worker


def keyed(**request):
    return request | {"idempotency_key": str(uuid4())}


@pytest.mark.slow
@pytest.mark.timeout(600)  # The client takes long to build its models.
async def test_from_a_brief_through_a_refined_proposal_to_a_buy(tmp_path):
    from adcp.types import RefineProposalsRequest

    async def refine(source, **asked):
        """The client checks lineage, constraints and digests for itself."""
        refinement = {"proposal_id": source["proposal_id"], **asked}
        request = RefineProposalsRequest.model_validate(keyed(refinements=[refinement]))
        checked = await client.refine_proposals_verified(
            request, declared, source_proposals={source["proposal_id"]: source}
        )
        assert checked.valid, checked
        return checked.task_result.data.model_dump(mode="json", exclude_none=True)["results"][0]

    with Worker(tmp_path, flags=PATIENT, MCP_AUTH_TOKENS="ann:ann-token") as worker:
        async with official_client(f"{worker.url}/mcp", "mcp", "ann-token") as (client, call):
            declared = (await call("get_adcp_capabilities", {}))["media_buy"]["proposal_refinement"]
            brief = keyed(account=ACCOUNT, brief="Video and podcasts, for $12,000")
            draft = (await call("request_proposals", brief))["proposals"][0]
            cheaper = {"total_budget": {"max": 10_000.5, "currency": "USD"}}
            result = await refine(draft, action="revise", ask="60% to video", constraints=cheaper)
            more = {"constraints": {"impressions": {"min": 900_000}}, "alternatives": {"count": 2}}
            assert (await refine(draft, action="revise", **more))["proposals"]
            held = (await refine(result["proposals"][0], action="finalize"))["proposal"]
            assert budgets(held) == {"video_preroll": 6000.3, "audio_podcast": 4000.2}

            named = {
                "proposal_id": held["proposal_id"],
                "proposal_terms_digest": held["terms_digest"],
            }
            buy = await call("accept_proposal", keyed(account=ACCOUNT, **named))
            asked = {"account": ACCOUNT, "media_buy_ids": [buy["media_buy_id"]]}
            [booked] = (await call("get_media_buys", asked))["media_buys"]
    assert {each["product_id"]: each["budget"] for each in booked["packages"]} == budgets(held)
    assert booked["accepted_proposal_terms_digest"] == held["terms_digest"]
