import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import DISPLAY, Buyer, banner


def assigning(buy, creative_id="banner"):
    return {"creative_id": creative_id, "package_id": buy["packages"][0]["package_id"]}


async def actions(buyer, *creatives, **more):
    reply = await buyer.call("sync_creatives", creatives=list(creatives), **more)
    return [each["action"] for each in reply["creatives"]]


async def library(buyer, **request):
    return (await buyer.call("list_creatives", **request))["creatives"]


async def test_creatives_are_created_updated_and_checked_one_by_one(any_buyer):
    assert await actions(any_buyer, banner(), banner("narrow", 299), validation_mode="lenient") == [
        "created",
        "failed",
    ]
    assert await actions(any_buyer, banner()) == ["unchanged"]
    assert await actions(any_buyer, banner(tags=["summer"]), banner("b")) == ["updated", "created"]
    [found] = await library(any_buyer, filters={"tags": ["summer"]})
    assert (found["creative_id"], found["status"]) == ("banner", "approved")


async def test_a_dry_run_and_a_failed_strict_sync_leave_nothing(buyer):
    assert await actions(buyer, banner(), dry_run=True) == ["created"]
    both = [banner(), banner("narrow", 299)]
    refusal = await buyer.refusal("sync_creatives", creatives=both, validation_mode="strict")
    assert refusal[0] == "CREATIVE_REJECTED"
    assert await library(buyer) == []


async def test_assigning_starts_a_buy_and_canceling_frees_the_creative(any_buyer):
    buy = await any_buyer.buy()
    await actions(any_buyer, banner(), assignments=[assigning(buy)])
    assert (await any_buyer.read(buy))["status"] == "active"
    assert await library(any_buyer, filters={"unassigned": True}) == []
    await any_buyer.update(buy, canceled=True)
    assert len(await library(any_buyer, filters={"unassigned": True})) == 1


async def test_a_creative_in_the_wrong_format_is_not_assigned(any_buyer):
    buyer = any_buyer
    buy = await buyer.buy(DISPLAY | {"product_id": "video_preroll"})
    reply = await buyer.call(
        "sync_creatives",
        creatives=[banner()],
        assignments=[assigning(buy)],
        validation_mode="lenient",
    )
    [why] = reply["creatives"][0]["assignment_errors"].values()
    assert why == "The creative's format is not one of these: video_30s, video_15s"
    assert (await buyer.read(buy))["status"] == "pending_creatives"


async def test_only_before_3_2_may_a_creative_be_assigned_before_it_is_synced(seller, buyer):
    package = DISPLAY | {"creative_assignments": [{"creative_id": "banner"}]}
    assert (await buyer.refusal("create_media_buy", **buyer.order(package)))[
        0
    ] == "CREATIVE_NOT_FOUND"
    older = Buyer(seller, release="3.1")
    buy = await older.buy(package)
    assert buy["media_buy_status"] == "pending_creatives"
    await actions(older, banner())
    assert (await older.read(buy))["status"] == "active"


async def test_assignment_operations_replace_a_creative(buyer):
    buy = await buyer.running_buy()
    swap = assigning(buy, "new") | {"operation": "replace", "replaces_creative_id": "banner"}
    await actions(buyer, banner("new"), assignment_operations=[swap])
    [package] = (await buyer.read(buy))["packages"]
    assert package["creative_approvals"] == [{"creative_id": "new", "approval_status": "approved"}]


async def test_a_creative_named_by_kind_is_listed_in_every_release(seller, buyer):
    by_kind = banner(format_kind="image")
    del by_kind["format_id"]
    await actions(buyer, by_kind)
    assert (await library(buyer))[0]["format_kind"] == "image"
    assert (await library(Buyer(seller, release="3.0")))[0]["format_id"]["id"] == "display_300x250"


async def test_a_rejected_creative_impairs_its_buy_until_the_publisher_relents(seller, buyer):
    buy = await buyer.running_buy()
    await verdicts.review_creative(seller, buy["media_buy_id"], "banner", "rejected", "Too loud")
    assert await actions(buyer, banner(name="Renamed")) == ["updated"]
    assert (await library(buyer))[0]["status"] == "pending_review"
    [impairment] = (await buyer.read(buy))["impairments"]
    assert impairment["transition"] == {"from": "approved", "to": "rejected"}
    await verdicts.review_creative(seller, buy["media_buy_id"], "banner", "approved", None)
    assert (await buyer.read(buy))["health"] == "ok"


async def test_a_sync_is_strict_unless_it_says_otherwise(any_buyer):
    both = [banner(), banner("narrow", 299)]
    refusal = await any_buyer.refusal("sync_creatives", creatives=both)
    assert refusal == ("CREATIVE_REJECTED", "creatives[1]")
    nowhere = [{"creative_id": "banner", "package_id": "none"}]
    refusal = await any_buyer.refusal("sync_creatives", creatives=[banner()], assignments=nowhere)
    assert refusal[0] == "PACKAGE_NOT_FOUND"
    assert await library(any_buyer) == []


async def test_a_packages_rotation_has_one_meaning(buyer):
    def rotating(*rules):
        listed = [{"creative_id": id, **rule} for id, rule in zip("ab", rules, strict=False)]
        return DISPLAY | {"creative_assignments": listed}

    await actions(buyer, banner("a"), banner("b"))
    even, first = {"rotation_mode": "even"}, {"rotation_mode": "sequential", "sequence_position": 1}
    twice = rotating({"weight": 1}) | {"creatives": [banner("a", weight=2)]}
    for package in (
        rotating(even, {}),
        rotating(even | {"weight": 1}),
        rotating(first, first),
        twice,
    ):
        assert "adcp_error" in await buyer.send("create_media_buy", **buyer.order(package))
    await buyer.buy(rotating(first, first | {"group_id": "other"}))
    buy = await buyer.buy(rotating(even))
    await actions(buyer, banner("b"), assignments=[assigning(buy, "b")])
    assigned = (await buyer.read(buy))["packages"][0]["creative_assignments"]
    assert assigned == rotating(even, even)["creative_assignments"]


async def test_the_library_is_filtered_by_format_and_asset(buyer):
    await actions(buyer, banner())
    ours = banner()["format_id"]
    for filters, found in [
        ({"format_ids": [ours | {"agent_url": "https://SALES.news.example:443/mcp"}]}, 1),
        ({"format_ids": [ours | {"agent_url": "https://other.example/mcp"}]}, 0),
        ({"format_kinds": ["image"]}, 1),
        ({"format_kinds": ["html5"]}, 0),
        ({"asset_types": ["image", "zip"]}, 1),
        ({"asset_types": ["video"]}, 0),
        ({"concept_ids": ["spring"]}, 0),
        ({"has_variables": True}, 0),
        ({"has_variables": False}, 1),
    ]:
        assert len(await library(buyer, filters=filters)) == found, filters
    matching = {
        "assignment_projection": "matching",
        "filters": {"indicator_types": ["creative_fatigue"]},
    }
    refusal = await buyer.refusal("list_creatives", **matching)
    assert refusal == ("UNSUPPORTED_FEATURE", "assignment_projection")


async def test_only_the_fields_that_are_asked_for_are_listed(any_buyer):
    await actions(any_buyer, banner(tags=["summer"]))
    [found] = await library(any_buyer, fields=["tags"])
    assert found["tags"] == ["summer"] and found.keys().isdisjoint({"assets", "assignments"})


@pytest.mark.parametrize("packages", [3, 60])
async def test_a_creatives_assignments_are_counted_and_cut_to_the_limit(buyer, packages):
    await actions(buyer, banner())
    buy = await buyer.buy(
        *[DISPLAY | {"creative_assignments": [{"creative_id": "banner"}]}] * packages
    )
    first, *rest = (each["package_id"] for each in buy["packages"])
    await buyer.update(buy, packages=[{"package_id": first, "canceled": True}])
    shown = (await library(buyer, assignment_limit=200))[0]["assignments"]
    assert [each["package_id"] for each in shown["assigned_packages"]] == sorted(rest)
    shown = (await library(buyer, assignment_limit=1))[0]["assignments"]
    assert (shown["assignment_count"], shown["assignments_truncated"]) == (packages - 1, True)
    assert len(shown["assigned_packages"]) == 1


async def test_a_creative_named_by_its_kind_runs_in_any_format_that_it_fits(tmp_path):
    twin = '[[formats]]\nid = "twin"\nname = "Twin"\nkind = "image"\nwidth = 300\nheight = 250\n'
    file = tmp_path / "catalogue.toml"
    file.write_text(EXAMPLE_CATALOGUE.read_text().replace("[[formats]]", f"{twin}[[formats]]", 1))
    seller = Seller(SellerOptions(catalogue=file, trusted_buyers=["*"]), store="memory://")
    buyer, by_kind = Buyer(seller), banner(format_kind="image")
    by_id = banner("other", format_id=by_kind.pop("format_id") | {"id": "twin"})
    assert await actions(buyer, by_kind, by_id) == ["created", "created"]
    buy = await buyer.buy(DISPLAY | {"creative_assignments": [{"creative_id": "banner"}]})
    assert buy["media_buy_status"] == "active"
    refusal = await buyer.refusal("sync_creatives", assignments=[assigning(buy, "other")])
    assert refusal == ("CREATIVE_REJECTED", "assignments")
    await seller.close()
