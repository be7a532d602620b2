"""A product's provenance verifier, played by a stand-in on loopback."""

from pathlib import Path

import pytest

from adcp_http import HttpTransportOptions
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import SANDBOX_ACCOUNT, Buyer, banner

CAPTURED = {"digital_source_type": "digital_capture"}
GENERATED = {"digital_source_type": "trained_algorithmic_media"}
CARVE_OUT = {
    "code": "OVERSIGHT_DISCLOSURE_CARVEOUT_CLAIMED",
    "severity": "audit-worthy",
    "recovery": "informational",
    "field": "provenance.disclosure.required",
    "message": "An editor is said to have directed it",
    "details": {
        "agent_url": "https://verifier.example/mcp",
        "claimed_value": {"human_oversight": "directed", "disclosure_required": False},
    },
}


def finds(value, confidence=0.95, **more):
    result = {"feature_id": "ai_generated", "value": value, "confidence": confidence}
    return {"results": [result], "detail_url": "https://verifier.example/private", **more}


@pytest.fixture
async def seller(clean_surroundings, trusted_agent):
    verifier = f'{{ agent_url = "{trusted_agent.url}", feature_id = "ai_generated" }}'
    policy = f"creative_policy = {{ accepted_verifiers = [{verifier}] }}\n"
    Path("own.toml").write_text(EXAMPLE_CATALOGUE.read_text() + policy)
    seller = Seller(SellerOptions(catalogue="own.toml", trusted_buyers="*"), store="memory://")
    seller.bind(HttpTransportOptions(outbound_loopback_only=True, sandbox=True))
    trusted_agent.needs_credentials = False
    yield seller
    await seller.close()


async def synced(buyer, *provenances):
    creatives = [banner(f"c{n}", provenance=each) for n, each in enumerate(provenances)]
    return (await buyer.call("sync_creatives", creatives=creatives))["creatives"]


async def test_a_contradicted_claim_is_refused_with_no_more_than_adcp_allows(buyer, trusted_agent):
    trusted_agent.features = finds(True)
    [result] = await synced(buyer, CAPTURED)
    [error] = result["errors"]
    assert (result["action"], error["code"]) == ("failed", "PROVENANCE_CLAIM_CONTRADICTED")
    assert error["field"] == "creatives[0].provenance.digital_source_type"
    assert error["details"] == {
        "agent_url": trusted_agent.url,
        "feature_id": "ai_generated",
        "claimed_value": "digital_capture",
        "observed_value": True,
        "confidence": 0.95,
    }
    assert (await buyer.call("list_creatives"))["creatives"] == []


@pytest.mark.parametrize(
    ("claim", "features", "status"),
    [
        (CAPTURED, finds(False), "approved"),
        (GENERATED, finds(True), "approved"),
        (CAPTURED, finds(True, 0.6), "pending_review"),
        (CAPTURED, finds("maybe"), "pending_review"),
        (CAPTURED, {"results": []}, "pending_review"),
        (CAPTURED, {"results": 7}, "pending_review"),
    ],
)
async def test_a_trusted_buyers_creative_waits_unless_the_verifier_clears_it(
    buyer, trusted_agent, claim, features, status
):
    trusted_agent.features = features
    assert (await synced(buyer, claim))[0]["status"] == status


async def test_a_verifier_that_is_down_is_asked_once_a_request(buyer, trusted_agent):
    trusted_agent.features = 503
    results = await synced(buyer, CAPTURED, CAPTURED, {})
    assert [each["status"] for each in results] == ["pending_review", "pending_review", "approved"]
    assert sum(b"get_creative_features" in each.body for each in trusted_agent.requests) == 1


async def test_an_audit_observation_goes_to_the_publisher_alone(seller, buyer, trusted_agent):
    trusted_agent.features = finds(True, audit_observations=[CARVE_OUT, {"code": 1}])
    assert (await synced(buyer, GENERATED))[0]["action"] == "created"
    [waiting] = await verdicts.waiting(seller)
    assert waiting["audit_observations"] == [CARVE_OUT]
    assert "audit" not in str(await buyer.call("list_creatives"))


async def test_a_sandbox_asks_only_the_verifier_that_a_test_seeded(seller, trusted_agent):
    buyer = Buyer(seller, account=SANDBOX_ACCOUNT)
    await synced(buyer, CAPTURED)
    assert trusted_agent.requests == []
    policy = {"co_branding": "none", "landing_page": "any", "templates_available": False}
    policy["accepted_verifiers"] = [{"agent_url": trusted_agent.url, "feature_id": "ai_generated"}]
    await buyer.control("seed_product", product_id="p", fixture={"creative_policy": policy})
    trusted_agent.features = finds(True, audit_observations=[CARVE_OUT])
    assert (await synced(buyer, GENERATED))[0]["status"] == "approved"
    found = await buyer.control("query_provenance_audit_observations", creative_id="c0")
    assert found["audit_observations"] == [CARVE_OUT]
