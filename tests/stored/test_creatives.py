"""The creatives of the first release take their place in the review."""

import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import DISPLAY, Buyer, banner
from tests.stored.conftest import FIRST, only

pytestmark = only(FIRST)


@pytest.fixture
async def seller(upgrade):
    options = SellerOptions(catalogue=FIRST / "catalogue.toml", trusted_buyers=["ann"])
    return await upgrade("seller", Seller(options))


async def test_old_verdicts_and_assignments_hold(seller):
    buyer, running = Buyer(seller.server), seller.reply("running")
    reply = await buyer.call("sync_creatives", creatives=[banner(name="New"), banner("as_bad")])
    assert [each["status"] for each in reply["creatives"]] == ["approved", "pending_review"]
    buy = await buyer.buy(DISPLAY | {"creative_assignments": [{"creative_id": "banner"}]})
    await verdicts.review_creative(seller.server, buy["media_buy_id"], "banner", "rejected")
    assert [(await buyer.read(each))["health"] for each in (running, buy)] == ["impaired"] * 2


async def test_one_that_waited_is_in_the_queue(seller):
    store, buy = seller.server.store_for("ann"), seller.reply("later")
    [bad] = [each async for each in store.each("creatives") if each["status"] == "rejected"]
    # As that release left a rejected creative that its buyer then changed.
    await store.put("creatives", bad["key"], bad | {"status": "pending_review"})
    [item] = await verdicts.waiting(seller.server)
    assert item["media_buy_ids"] == [buy["media_buy_id"]]
    await verdicts.decide(seller.server, item["review_id"], "approved")
    [package] = (await Buyer(seller.server).read(buy))["packages"]
    assert package["creative_approvals"] == [{"creative_id": "bad", "approval_status": "approved"}]
