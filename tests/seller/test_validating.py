import pytest

from adcp_http import slot_violations
from tests.seller.buyer import SANDBOX_ACCOUNT, Buyer, banner

IMAGE = banner()["assets"]["image"]
TEXT = {"asset_type": "text", "content": "Trail gear"}
VIDEO = {"asset_type": "video", "url": "https://a.example/a.mp4", "width": 640, "height": 360}


@pytest.fixture(params=["3.1", "3.2"])
def buyer(request, seller):
    return Buyer(seller, release=request.param)


async def verdict(buyer, target, kind, **assets):
    target = dict(zip(("kind", "id"), target.split(), strict=True))
    manifest = {"format_kind": kind, "assets": assets}
    [result] = (await buyer.call("validate_input", manifest=manifest, targets=[target]))["results"]
    assert result["target"] == target
    broken = [f"{each['rule']} {each['field']}" for each in result.get("violations", ())]
    assert bool(broken) == (result["result_kind"] == "validated_fail")
    return broken or result["result_kind"]


async def test_a_manifest_is_held_to_the_slots_of_a_canonical_format(buyer):
    assert await verdict(buyer, "canonical image", "image", image_main=IMAGE) == "validated_pass"
    assert await verdict(buyer, "canonical image", "image", headline=IMAGE) == [
        "required_slot assets.image_main",
        "asset_type assets.headline",
    ]
    kind, link = "responsive_creative", {"asset_type": "url", "url": "https://a.example/"}
    assets = {"headlines": [TEXT], "descriptions": [TEXT] * 6, "logo": IMAGE}
    assert await verdict(buyer, f"canonical {kind}", kind, **assets, landing_page_url=link) == [
        "min_count assets.headlines",
        "max_count assets.descriptions",
    ]
    own = await buyer.call("validate_input", manifest={"format_kind": "html5", "assets": {}})
    assert own["results"][0]["violations"][0]["field"] == "assets.html5_bundle"


def test_a_slot_may_limit_its_text():
    slot = {"asset_group_id": "title", "asset_type": "text", "max_chars": 9}
    assert slot_violations({"title": TEXT}, [slot | {"max_chars": 10}]) == []
    assert slot_violations({"title": TEXT}, [slot]) == [
        {"rule": "max_chars", "field": "assets.title", "expected": 9, "predicted": 10}
    ]


@pytest.mark.parametrize(
    ("product", "kind", "asset", "expected"),
    [
        ("display_run_of_site", "image", IMAGE, "validated_pass"),
        ("display_run_of_site", "image", IMAGE | {"width": 1}, ["dimensions assets.image"]),
        ("display_run_of_site", "image", TEXT, ["required_slot assets.image"]),
        ("video_preroll", "video_hosted", VIDEO | {"duration_ms": 30_000}, "validated_pass"),
        ("video_preroll", "video_hosted", VIDEO | {"duration_ms": 5}, ["duration assets.video"]),
        ("video_preroll", "video_hosted", VIDEO, ["duration assets.main"]),
    ],
)
async def test_a_product_passes_what_a_sync_would_take(buyer, product, kind, asset, expected):
    assert await verdict(buyer, f"product {product}", kind, main=asset) == expected
    creative = {"creative_id": "a", "name": "a", "format_kind": kind, "assets": {"main": asset}}
    synced = await buyer.send("sync_creatives", creatives=[creative])
    assert ("adcp_error" in synced) == (expected != "validated_pass")


async def test_a_target_that_cannot_be_judged_is_named(buyer):
    assert await verdict(buyer, "product video_preroll", "image", a=IMAGE) == ["format format_kind"]
    manifest = {"format_kind": "image", "assets": {}}
    for kind, id, refusal in [
        ("product", "none", ("PRODUCT_NOT_FOUND", "targets[0].id")),
        ("canonical", "../../core/error", ("INVALID_REQUEST", "targets")),
        ("third_party_format", "https://a.example/", ("UNSUPPORTED_FEATURE", "targets[0].kind")),
    ]:
        targets = [{"kind": kind, "id": id}]
        assert await buyer.refusal("validate_input", manifest=manifest, targets=targets) == refusal
    declared = await buyer.call("get_adcp_capabilities", account=None)
    assert declared["supported_protocols"] == ["media_buy"]


async def test_a_product_that_is_made_from_a_brief_cannot_be_foretold(sandbox):
    tester = Buyer(sandbox, account=SANDBOX_ACCOUNT)
    slots = [{"asset_group_id": "script", "asset_type": "text", "required": True}]
    params = {"synthesis_nondeterministic": True, "asset_source": "agent_synthesized"}
    fixture = {
        "format_options": [{"format_kind": "video_hosted", "params": params | {"slots": slots}}],
        "pricing_options": [{"pricing_option_id": "cpm", "fixed_price": 1}],
    }
    await tester.control("seed_product", product_id="made", fixture=fixture)
    assert await verdict(tester, "product made", "video_hosted") == ["required_slot assets.script"]
    made = await verdict(tester, "product made", "video_hosted", script=TEXT)
    assert made == "unvalidatable_nondeterministic"


async def test_another_agents_format_of_the_same_id_fails_as_it_would_in_a_buy(buyer):
    async def result(**named):
        targets = [{"kind": "product", "id": "display_run_of_site"}]
        manifest = named | {"assets": {"image": IMAGE}}
        reply = await buyer.call("validate_input", manifest=manifest, targets=targets)
        return [each["field"] for each in reply["results"][0].get("violations", ())]

    own = banner()["format_id"]
    assert await result(format_id=own) == []
    assert await result(format_id=own | {"agent_url": "https://other.example"}) == ["format_id"]
    for domain, expected in ("news.example", []), ("other.example", ["format_option_ref"]):
        ref = {"scope": "publisher", "publisher_domain": domain, "format_option_id": own["id"]}
        assert await result(format_kind="image", format_option_ref=ref) == expected
