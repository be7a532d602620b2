"""The official client, and contexts that the official SDK signs, against a served seller."""

import asyncio
from uuid import uuid4

import jwt
import pytest

from adcp_http.signing.keys import generate_key
from tests.seller.test_served import PATIENT
from tests.support.governance import SELLER_URL
from tests.support.official_client import official_client
from tests.support.samples import ACCOUNT
from tests.support.worker import Worker


def keyed(**request):
    return request | {"idempotency_key": str(uuid4())}


@pytest.mark.slow
@pytest.mark.timeout(600)  # The client takes long to build its models.
async def test_from_a_brief_to_a_buy_that_governance_approves(tmp_path, trusted_agent):
    from adcp.governance import issue_governance_authorization
    from adcp.types import AcceptProposalRequest

    async def refine(source, **asked):
        refinements = [{"proposal_id": source["proposal_id"], **asked}]
        return (await call("refine_proposals", keyed(refinements=refinements)))["results"][0]

    async def accept(key=trusted_agent.key):
        named = {"proposal_id": held["proposal_id"], "proposal_terms_digest": held["terms_digest"]}
        request = AcceptProposalRequest(**keyed(adcp_version="3.2", account=ACCOUNT, **named))
        request.governance_context = issue_governance_authorization(
            private_key=jwt.PyJWK(key).key, key_id=key["kid"], alg="EdDSA",
            issuer=trusted_agent.url, audience=SELLER_URL, caller="https://buyer.example",
            subject=str(uuid4()), plan_hash="plan", check_id="check", task="accept_proposal",
            payload=request.model_dump(mode="json", exclude_none=True),
            authorized_commitment={"amount": 10_000, "currency": "USD"},
        )  # fmt: skip
        return await client.accept_proposal(request)

    async def booked():
        asked = {"account": ACCOUNT, "status_filter": ["pending_creatives"]}
        return (await call("get_media_buys", asked))["media_buys"]

    settings = {
        "MCP_AUTH_TOKENS": "ann:ann-token",
        "MCP_OUTBOUND_LOOPBACK_ONLY": "true",
        "MCP_OUTBOUND_TIMEOUT_SECONDS": "8",
        "SSL_CERT_FILE": str(trusted_agent.certificate),
    }
    with Worker(tmp_path, flags=PATIENT, **settings) as worker:
        async with official_client(f"{worker.url}/mcp", "mcp", "ann-token") as (client, call):
            await call("sync_governance", keyed(**trusted_agent.registration(ACCOUNT)))
            brief = keyed(account=ACCOUNT, brief="Video and podcasts, for $12,000")
            draft = (await call("request_proposals", brief))["proposals"][0]
            cheaper = {"total_budget": {"max": 10_000, "currency": "USD"}}
            [revised] = (await refine(draft, action="revise", constraints=cheaper))["proposals"]
            held = (await refine(revised, action="finalize"))["proposal"]

            forged = await accept(generate_key(trusted_agent.key["kid"]))
            assert forged.adcp_error["details"] == {"reason": "governance_token_invalid"}
            trusted_agent.verdict = "denied"
            assert (await accept()).adcp_error["code"] == "GOVERNANCE_DENIED"
            trusted_agent.verdict = "silent"
            assert (await accept()).adcp_error["code"] == "GOVERNANCE_UNAVAILABLE"
            assert await booked() == []

            trusted_agent.verdict = "approved"
            while not (result := await accept()).success:
                assert result.adcp_error["code"] == "GOVERNANCE_UNAVAILABLE"
                await asyncio.sleep(result.adcp_error["retry_after"])
            [buy] = await booked()
    planned = trusted_agent.checks[-1]["planned_delivery"]
    assert planned["proposal_terms_digest"] == held["terms_digest"]
    assert buy["total_budget"] == planned["total_budget"] == 10_000
