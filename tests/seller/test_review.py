"""Nothing runs until the publisher has approved that content, unless they trust its buyer."""

from functools import partial

import pytest

from adcp_http.seller import Seller, SellerOptions, terms
from adcp_http.seller.catalogue import editing
from adcp_http.seller.creatives import queue, verdicts
from adcp_http.seller.media_buys import export
from tests.seller.buyer import DISPLAY, GUARANTEED, OTHER_ACCOUNT, SANDBOX_ACCOUNT, Buyer, banner

LINK = {"asset_type": "url", "url": "https://casino.example/"}
IMAGE = banner()["assets"]["image"]
CASINO = banner(assets={"image": IMAGE | {"url": "https://a.example/casino.png"}})


@pytest.fixture
def seller(reviewing):
    return reviewing


async def sync(buyer, *creatives, **more):
    reply = await buyer.call("sync_creatives", creatives=list(creatives), **more)
    return [(each["action"], each.get("status")) for each in reply["creatives"]]


async def waiting(seller):
    return (await verdicts.waiting(seller)).items


async def decide_all(seller, status="approved", reason=None):
    for each in await waiting(seller):
        await verdicts.decide(seller, each["review_id"], status, reason)


async def standing(buyer, buy):
    read = await buyer.read(buy)
    return read["status"], [a["approval_status"] for a in read["packages"][0]["creative_approvals"]]


async def trust(seller, trusts=True):
    await terms.save(seller.shared, "ann", terms.BuyerTerms(trusts_creatives=trusts))


async def test_an_inline_creative_runs_only_once_it_is_approved(seller, any_buyer):
    buy = await any_buyer.running_buy()
    assert await standing(any_buyer, buy) == ("pending_creatives", ["pending_review"])
    [item] = await waiting(seller)
    assert (item["buyer"], item["assets"]) == ("ann", banner()["assets"])
    assert item["media_buy_ids"] == [buy["media_buy_id"]]
    await decide_all(seller)
    assert await standing(any_buyer, buy) == ("active", ["approved"])
    assert await waiting(seller) == []
    [action] = await seller.actions.list()
    assert (action.action, action.details["content"]) == ("creatives.approve", item["content"])


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize(
    "changed",
    [
        CASINO,
        banner(assets={"image": IMAGE, "click_url": LINK}),
        banner(assets={"image": IMAGE | {"alt_text": "Bet now"}}),
        banner(provenance={"disclosure": {"required": True}}),
    ],
)
async def test_changed_content_does_not_run_on_the_earlier_approval(seller, buyer, changed, inline):
    buy = await buyer.running_buy()
    await decide_all(seller)
    if inline:
        await buyer.buy(DISPLAY | {"creatives": [changed]})
    else:
        assert await sync(buyer, changed) == [("updated", "pending_review")]
    assert await standing(buyer, buy) == ("active", ["pending_review"])
    assert [each["assets"] for each in await waiting(seller)] == [changed["assets"]]
    await decide_all(seller, "rejected", "No gambling")
    read = await buyer.read(buy)
    assert read["packages"][0]["creative_approvals"][0]["rejection_reason"] == "No gambling"
    assert read["health"] == "impaired"


async def test_a_change_of_nothing_that_is_seen_keeps_approval_and_revision(seller, buyer):
    buy = await buyer.running_buy()
    await decide_all(seller)
    revision = (await buyer.read(buy))["revision"]
    same = [{"creative_id": "banner", "package_id": buy["packages"][0]["package_id"]}]
    assert await sync(buyer, banner(name="New", tags=["a"])) == [("updated", "approved")]
    await sync(buyer, banner(), assignments=same)
    await buyer.buy(DISPLAY | {"creatives": [banner(name="Inline")]})
    await trust(seller)
    assert await sync(buyer, CASINO) == [("updated", "approved")]
    assert (await buyer.update(buy, revision=revision, paused=True))["revision"] == revision + 1


async def test_a_verdict_applies_only_to_the_content_that_was_shown(seller, buyer):
    buy = await buyer.running_buy()
    [shown] = await waiting(seller)
    await sync(buyer, CASINO)
    by_buy = seller, buy["media_buy_id"], "banner", "approved"
    with pytest.raises(LookupError, match="the buyer has changed it"):
        await verdicts.decide(seller, shown["review_id"], "approved")
    with pytest.raises(ValueError, match="since it was shown"):
        await verdicts.review_creative(*by_buy, content=shown["content"])
    with pytest.raises(ValueError, match="has changed this creative: look"):
        await verdicts.review_creative(*by_buy)
    assert await standing(buyer, buy) == ("pending_creatives", ["pending_review"])
    [shown] = await waiting(seller)
    await sync(buyer, CASINO | {"name": "Renamed"})
    assert (await verdicts.decide(seller, shown["review_id"], "approved"))["status"] == "approved"


async def test_what_was_rejected_is_reviewed_again_even_from_a_trusted_buyer(seller, buyer):
    await trust(seller)
    buy = await buyer.running_buy()
    await verdicts.review_creative(seller, buy["media_buy_id"], "banner", "rejected", "Too loud")
    disguised = banner("disguised", assets={"other": IMAGE, "click_url": LINK})
    assert await sync(buyer, banner("again"), disguised, CASINO | {"creative_id": "new"}) == [
        ("created", "pending_review"),
        ("created", "pending_review"),
        ("created", "approved"),
    ]
    elsewhere = Buyer(seller, account=OTHER_ACCOUNT)
    assert (await elsewhere.running_buy())["media_buy_status"] == "pending_creatives"
    await decide_all(seller)
    assert await sync(buyer, banner("later")) == [("created", "approved")]


@pytest.mark.parametrize(
    ("trusted", "mode", "statuses"),
    [
        ([], "require_human", ["pending_review", "pending_review"]),
        (["bob"], "require_human", ["pending_review", "approved"]),
        (["*"], "auto_approve", ["approved", "approved"]),
    ],
)
async def test_capabilities_say_whether_anyone_is_reviewed(trusted, mode, statuses):
    seller = Seller(SellerOptions(trusted_buyers=trusted), store="memory://")
    got = [(await sync(Buyer(seller, name), banner()))[0][1] for name in ("ann", "bob")]
    declared = await Buyer(seller).call("get_adcp_capabilities", account=None)
    await seller.close()
    assert (declared["media_buy"]["creative_approval_mode"], got) == (mode, statuses)


async def test_only_test_credentials_are_told_that_nobody_reviews(sandbox):
    for name, mode in ("tester", "auto_approve"), ("ann", "require_human"):
        declared = await Buyer(sandbox, name).call("get_adcp_capabilities", account=None)
        assert declared["media_buy"]["creative_approval_mode"] == mode


async def test_the_queue_is_paged_over_all_buyers_and_has_nothing_unreal(seller, buyer):
    await sync(buyer, banner("a"), banner("b"))
    await sync(Buyer(seller, "bob"), banner("a"))
    await sync(buyer, banner("dry"), dry_run=True)
    await sync(Buyer(seller, account=SANDBOX_ACCOUNT), banner("test"))
    first = await verdicts.waiting(seller, limit=2)
    second = await verdicts.waiting(seller, limit=2, cursor=first.cursor)
    found = sorted((each["buyer"], each["creative_id"]) for each in [*first, *second])
    assert found == [("ann", "a"), ("ann", "b"), ("bob", "a")]
    assert (first.total_count, second.cursor) == (3, None)
    await queue.forget(seller.shared, "ann")
    assert (await verdicts.waiting(seller)).total_count == 1


async def test_the_creative_of_an_order_that_waits_is_reviewed_meanwhile(seller, buyer):
    task = await buyer.running_buy(GUARANTEED)
    await decide_all(seller)
    assert (await seller.tasks.approve(task["task_id"]))["media_buy_status"] == "active"


async def test_approving_an_order_neither_approves_nor_restores_its_creative(seller, buyer):
    task = await buyer.running_buy(GUARANTEED)
    await sync(buyer, CASINO)
    buy = await seller.tasks.approve(task["task_id"])
    assert await standing(buyer, buy) == ("pending_creatives", ["pending_review"])
    assert [each["assets"] for each in await waiting(seller)] == [CASINO["assets"]]


async def test_an_order_can_be_approved_and_its_creative_rejected(seller, buyer):
    task = await buyer.running_buy(GUARANTEED)
    await decide_all(seller, "rejected", "Too loud")
    buy = await seller.tasks.approve(task["task_id"])
    assert await standing(buyer, buy) == ("pending_creatives", ["rejected"])


async def test_one_id_cannot_stand_for_two_creatives_in_a_buy(buyer):
    order = buyer.order(DISPLAY | {"creatives": [banner()]}, DISPLAY | {"creatives": [CASINO]})
    field = "packages[1].creatives[0].creative_id"
    assert await buyer.refusal("create_media_buy", **order) == ("INVALID_REQUEST", field)


async def test_a_change_that_waits_can_bring_new_content_for_its_own_buy(seller, buyer):
    task = await buyer.running_buy(GUARANTEED)
    await decide_all(seller)
    buy = await seller.tasks.approve(task["task_id"])
    change = {"package_id": buy["packages"][0]["package_id"], "budget": 9000, "creatives": [CASINO]}
    task = await buyer.update(buy, packages=[change])
    await decide_all(seller)
    await seller.tasks.approve(task["task_id"])
    assert await standing(buyer, buy) == ("active", ["approved"])
    assert (await buyer.read(buy))["total_budget"] == 9000


@pytest.mark.parametrize("verdict", ["approved", "rejected"])
async def test_no_change_is_approved_unless_its_content_is_named(seller, buyer, verdict):
    buy = await buyer.running_buy()
    review = partial(verdicts.review_creative, seller, buy["media_buy_id"], "banner")
    await review(verdict)
    await sync(buyer, CASINO)
    [shown] = await waiting(seller)
    for _ in range(2):  # A rejection that names no content does not show that it was seen.
        with pytest.raises(ValueError, match="has changed this creative: look"):
            await review("approved")
        await review("rejected")
    await review("approved", content=shown["content"])
    await review("rejected")
    await review("approved")
    assert await standing(buyer, buy) == ("active", ["approved"])


async def test_another_sellers_format_is_not_ours_of_the_same_id(buyer):
    ours = banner()["format_id"]
    ref = {"scope": "publisher", "format_option_id": ours["id"]}

    def by_ref(domain):
        named = {"format_kind": "image", "format_option_ref": ref | {"publisher_domain": domain}}
        return {name: value for name, value in banner(**named).items() if name != "format_id"}

    theirs = banner(format_id=ours | {"agent_url": "https://other.example/mcp"})
    for creative, field in [
        (theirs, "format_id"),
        (banner(format_id=ours | {"width": 728, "height": 90}), "format_id"),
        (by_ref("other.example"), "format_option_ref"),
    ]:
        refusal = await buyer.refusal("sync_creatives", creatives=[creative])
        assert refusal == ("CREATIVE_REJECTED", f"creatives[0].{field}")
        order = buyer.order(DISPLAY | {"creatives": [creative]})
        assert (await buyer.refusal("create_media_buy", **order))[0] == "CREATIVE_REJECTED"
    order = buyer.order(DISPLAY | {"format_option_refs": [ref | {"publisher_domain": "a.example"}]})
    refusal = await buyer.refusal("create_media_buy", **order)
    assert refusal == ("UNSUPPORTED_FEATURE", "packages[0].format_option_refs")

    await sync(buyer, banner(format_id=ours | {"agent_url": "HTTPS://Sales.News.example:443/mcp"}))
    await sync(buyer, by_ref("news.example"))
    await sync(Buyer(buyer.seller, account=SANDBOX_ACCOUNT), theirs)


@pytest.mark.parametrize("is_whole", [False, True])
async def test_what_has_ended_is_not_exported_with_unreviewed_content(seller, buyer, is_whole):
    buy = await buyer.buy(DISPLAY | {"creatives": [banner()]}, DISPLAY)
    await decide_all(seller)
    canceled = {"package_id": buy["packages"][0]["package_id"], "canceled": True}
    await buyer.update(buy, **{"canceled": True} if is_whole else {"packages": [canceled]})
    await sync(buyer, CASINO)
    lines = [line async for line in export.as_csv(seller, ["canceled", "pending_creatives"])]
    assert len(lines) == 3
    assert "casino" not in "".join(lines)


@pytest.mark.parametrize("inline", [False, True])
async def test_an_order_takes_creatives_in_a_format_that_has_since_changed(seller, buyer, inline):
    buy = await buyer.buy()
    wider = {"id": "display_300x250", "name": "Box", "kind": "image", "width": 336, "height": 250}
    await editing.put_format(seller, wider)
    assert (await buyer.refusal("sync_creatives", creatives=[banner()]))[0] == "CREATIVE_REJECTED"
    named = {"package_id": buy["packages"][0]["package_id"]}
    if inline:
        await buyer.update(buy, packages=[named | {"creatives": [banner()]}])
    else:
        await sync(buyer, banner(), assignments=[named | {"creative_id": "banner"}])
    assert await standing(buyer, buy) == ("pending_creatives", ["pending_review"])
    await decide_all(seller)
    assert await standing(buyer, buy) == ("active", ["approved"])
