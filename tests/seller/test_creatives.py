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
