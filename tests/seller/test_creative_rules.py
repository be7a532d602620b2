"""What a creative must have for its format, and for its product's policy."""

from pathlib import Path

import pytest

from adcp_http import ConfigError
from adcp_http.seller import Seller, SellerOptions
from tests.seller.buyer import SANDBOX_ACCOUNT, Buyer, banner

AGENT = "https://sales.news.example/mcp"
FORMATS = {
    "display_300x250": 'kind = "image", width = 300, height = 250',
    "strict_only": 'kind = "image", width = 300, height = 250',
    "video": 'kind = "video", seconds = 30',
    "audio": 'kind = "audio", seconds = 30',
    "vast": 'kind = "vast", seconds = 30',
    "html5": 'kind = "html5", width = 300, height = 250',
    "tag": 'kind = "tag", width = 300, height = 250',
    "native": 'kind = "native", width = 300, height = 250',
}
PRODUCT = """
[[products]]
product_id = "{}"
name = "A product"
description = "A product"
channels = ["display"]
formats = {}
pricing_options = [{{ pricing_option_id = "cpm", fixed_price = 1 }}]
"""
CATALOGUE = f"""
formats = [{", ".join(f'{{ id = "{id}", name = "A", {rest} }}' for id, rest in FORMATS.items())}]
publisher = {{ name = "News", domain = "news.example", currency = "USD", agent_url = "{AGENT}" }}
{PRODUCT.format("open", [id for id in FORMATS if id != "strict_only"])}
{PRODUCT.format("strict", ["display_300x250", "strict_only"])}
[products.creative_policy]
provenance_required = true
accepted_verifiers = [{{ agent_url = "https://verifier.example/mcp" }}]
[products.creative_policy.provenance_requirements]
require_digital_source_type = true
require_synthetic_depiction = true
require_disclosure_metadata = true
require_embedded_provenance = true
"""

URL = "https://a.example/a"
IMAGE = banner()["assets"]["image"]
LINK = {"asset_type": "url", "url": URL}
TEXT = {"asset_type": "text", "content": "Shoes"}
ZIP = {"asset_type": "zip", "url": URL}
HTML = {"asset_type": "html", "content": "<p>Shoes</p>"}
VIDEO = {"asset_type": "video", "url": URL, "width": 640, "height": 360}
AUDIO = {"asset_type": "audio", "url": URL}
VAST = {"asset_type": "vast", "delivery_type": "url", "url": URL}
NATIVE = {"title": TEXT, "advertiser_name": TEXT, "landing_page_url": LINK}
RIGHT, SHORT = {"duration_ms": 30_000}, {"duration_ms": 15_000}


def layer(url):
    return {"method": "provenance_markers", "provider": "V", "verify_agent": {"agent_url": url}}


DECLARED = {
    "digital_source_type": "digital_capture",
    "synthetic_depiction": False,
    "disclosure": {"required": False},
    "embedded_provenance": [layer("https://VERIFIER.example:443/mcp")],
}


@pytest.fixture
async def seller(clean_surroundings):
    Path("own.toml").write_text(CATALOGUE)
    seller = Seller(SellerOptions(catalogue="own.toml", trusted_buyers="*"), store="memory://")
    yield seller
    await seller.close()


def creative(format, assets, **more):
    return banner(format_id={"agent_url": AGENT, "id": format}, assets=assets, **more)


def package(product, **more):
    return {"product_id": product, "pricing_option_id": "cpm", "budget": 10, **more}


async def outcome(buyer, sent, **more):
    reply = await buyer.call("sync_creatives", creatives=[sent], **more)
    return reply["creatives"][0]


async def test_each_kind_of_creative_is_checked_against_its_format(buyer):
    for format, assets, expected in [
        ("html5", {"html5_bundle": ZIP, "backup_image": IMAGE}, "approved"),
        ("html5", {"markup": HTML}, "approved"),
        ("html5", {"image": IMAGE}, "html5_bundle"),
        ("html5", {"html5_bundle": ZIP, "backup_image": IMAGE | {"width": 1}}, "width 300"),
        ("tag", {"tag_url": LINK}, "approved"),
        ("tag", {"tag": HTML}, "approved"),
        ("tag", {"click_url": LINK}, "tag_url"),
        ("native", NATIVE | {"main_image": IMAGE}, "approved"),
        ("native", NATIVE | {"main_image": IMAGE | {"height": 1}}, "height 250"),
        ("native", {"title": TEXT, "landing_page_url": LINK}, "advertiser_name"),
        ("vast", {"vast_tag": VAST | RIGHT}, "approved"),
        ("vast", {"vast_tag": VAST | SHORT}, "duration_ms 30000"),
        ("vast", {"vast_tag": VAST}, "pending_review"),
        ("video", {"video": VIDEO | RIGHT}, "approved"),
        ("video", {"video": VIDEO}, "duration_ms"),
        ("video", {"video": [VIDEO | RIGHT, VIDEO]}, "duration_ms"),
        ("video", {"video": VIDEO | RIGHT, "other": VIDEO | SHORT}, "duration_ms 30000"),
        ("audio", {"audio": AUDIO}, "duration_ms"),
        ("display_300x250", {"image": IMAGE | {"width": 299}}, "width 300"),
    ]:
        sent = creative(format, assets)
        got = await outcome(buyer, sent, validation_mode="lenient", dry_run=True)
        assert expected in (got.get("status") or got["errors"][0]["message"]), (format, assets)


async def test_an_inline_video_needs_its_length_too(any_buyer):
    order = any_buyer.order(package("open", creatives=[creative("video", {"video": VIDEO})]))
    field = "packages[0].creatives[0].assets.video.duration_ms"
    assert await any_buyer.refusal("create_media_buy", **order) == ("CREATIVE_REJECTED", field)


async def test_provenance_is_required_as_the_policy_says(buyer):
    def without(name):
        return {each: DECLARED[each] for each in DECLARED if each != name}

    stranger = DECLARED | {"embedded_provenance": [layer("https://other.example/mcp")]}
    for provenance, code, place in [
        (None, "REQUIRED", ""),
        ({}, "DIGITAL_SOURCE_TYPE_MISSING", ".digital_source_type"),
        (without("synthetic_depiction"), "SYNTHETIC_DEPICTION_MISSING", ".synthetic_depiction"),
        (without("disclosure"), "DISCLOSURE_MISSING", ".disclosure"),
        (DECLARED | {"disclosure": {"required": True}}, "DISCLOSURE_MISSING", ".disclosure"),
        (without("embedded_provenance"), "EMBEDDED_MISSING", ".embedded_provenance"),
        (stranger, "VERIFIER_NOT_ACCEPTED", ".embedded_provenance[0].verify_agent.agent_url"),
    ]:
        declared = {} if provenance is None else {"provenance": provenance}
        [error] = (await outcome(buyer, creative("strict_only", {"i": IMAGE}, **declared)))[
            "errors"
        ]
        assert error["code"] == f"PROVENANCE_{code}"
        assert error["field"] == f"creatives[0].provenance{place}"

    overridden = creative("strict_only", {"i": IMAGE | {"provenance": {}}}, provenance=DECLARED)
    [error] = (await outcome(buyer, overridden))["errors"]
    assert error["field"] == "creatives[0].assets.i.provenance.digital_source_type"
    both = [banner("good"), overridden]
    assert (await buyer.refusal("sync_creatives", creatives=both))[0] == error["code"]
    assert (await buyer.call("list_creatives"))["creatives"] == []
    on_the_asset = creative("strict_only", {"i": IMAGE | {"provenance": DECLARED}, "link": LINK})
    assert (await outcome(buyer, on_the_asset))["status"] == "approved"


async def test_a_policy_holds_in_its_products_packages_whatever_the_library_takes(buyer):
    assert (await outcome(buyer, banner()))["status"] == "approved"
    assigned = package("strict", creative_assignments=[{"creative_id": "banner"}])
    for each in assigned, package("strict", creatives=[banner("inline")]):
        refusal = await buyer.refusal("create_media_buy", **buyer.order(each))
        assert refusal[0] == "PROVENANCE_REQUIRED"
    await outcome(buyer, banner(provenance=DECLARED))
    buy = await buyer.buy(assigned)
    assert buy["media_buy_status"] == "active"
    await outcome(buyer, banner())
    [approval] = (await buyer.read(buy))["packages"][0]["creative_approvals"]
    assert approval["approval_status"] == "rejected"


async def test_buyers_are_shown_the_policy(any_buyer):
    products = (await any_buyer.call("get_products", buying_mode="wholesale"))["products"]
    assert [p.get("creative_policy", {}).get("provenance_required") for p in products] == [
        None,
        True,
    ]


async def test_a_seeded_policy_holds_until_another_product_is_seeded(sandbox):
    tester = Buyer(sandbox, "tester", SANDBOX_ACCOUNT)
    policy = {"co_branding": "none", "landing_page": "any", "templates_available": False}
    fixture = {"creative_policy": policy | {"provenance_required": True}}
    assert (await tester.control("seed_product", product_id="a", fixture=fixture))["success"]
    assert (await outcome(tester, banner()))["errors"][0]["code"] == "PROVENANCE_REQUIRED"
    await tester.control("seed_product", product_id="b")
    assert (await outcome(tester, banner()))["action"] == "created"


def test_requirements_that_would_be_ignored_stop_the_start(clean_surroundings):
    Path("own.toml").write_text(CATALOGUE.replace("provenance_required = true", ""))
    with pytest.raises(
        ConfigError, match=r"product strict, creative_policy: .*provenance_required"
    ):
        Seller(SellerOptions(catalogue="own.toml"), store="memory://")
