"""What each release stored for the reference seller opens, whole, on every store."""

import pytest

from adcp_http import AdcpError
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery import recording
from adcp_http.seller.media_buys import orders
from tests.seller.buyer import Buyer
from tests.stored.conftest import FIRST


@pytest.fixture
async def seller(upgrade, release):
    return await upgrade("seller", Seller(SellerOptions(catalogue=release / "catalogue.toml")))


async def test_changes_replay_and_reads_give_what_they_gave(seller):
    changes = ["account", "creatives", "running", "feedback", "cancel", "with countries"]
    for name in [*changes, "approved", "waiting change", "waiting order"]:
        assert await seller.repeat(name) == seller.reply(name) | {"replayed": True}
    await seller.read_as_before("get_media_buys", but=["available_actions", "valid_actions"])
    await seller.read_as_before("get_media_buy_delivery", but=["reporting_period"])
    await seller.read_as_before("list_creatives")
    await seller.read_as_before("list_accounts")
    [order] = [each async for each in orders.orders(seller.server, ["active"])]
    assert order["media_buy_id"] == seller.reply("running")["media_buy_id"]
    assert [each["creative_id"] for each in order["creatives"]] == ["banner"]
    assert [each["performance_index"] for each in order["feedback"]] == [1.2]


async def test_what_waited_for_approval_can_be_approved(seller, receiver):
    tasks = [seller.reply(name)["task_id"] for name in ("waiting change", "waiting order")]
    assert [each["task_id"] for each in await orders.pending(seller.server)] == tasks
    buys = [await orders.approve(seller.server, task) for task in tasks]
    buyer = Buyer(seller.server)
    assert [(await buyer.read(buy))["total_budget"] for buy in buys] == [20000, 9000]
    await seller.server.webhooks.drain()
    assert receiver.wait()[0].json["result"]["media_buy_id"] == buys[1]["media_buy_id"]


async def test_buys_go_on_changing_delivering_and_ending(seller):
    buyer, buy = Buyer(seller.server), seller.reply("running")
    assert await buyer.listed(status_filter=["active"]) == [buy["media_buy_id"]]
    seller.clock.advance(86_400)
    package = buy["packages"][0]["package_id"]
    await recording.record_delivery(seller.server, package, seller.day(1), {"impressions": 1000})
    totals = (await buyer.delivery(buy))["totals"]
    assert (totals["impressions"], totals["spend"]) == (3000, 13.5)
    await verdicts.review_creative(seller.server, buy["media_buy_id"], "bad", "approved", None)
    assert (await buyer.read(seller.reply("later")))["status"] == "pending_start"
    assert (await buyer.update(buy, revision=1, paused=True))["revision"] == 2
    seller.clock.advance(73 * 365 * 86_400)
    assert buy["media_buy_id"] in await buyer.listed(status_filter=["completed"])


async def test_an_account_with_countries_keeps_its_id_and_its_buys(seller):
    def buyer_in(*countries):
        return Buyer(seller.server, account=account | {"brand": brand | {"countries": countries}})

    account = seller.then["with countries"]["request"]["account"]
    brand, buy = account["brand"], seller.reply("with countries")
    assert await buyer_in("AT", "DE").read(buy)
    assert await buyer_in("US").read(buy) is None
    [id] = [
        x["account_id"] for x in seller.reply("list_accounts")["accounts"] if "de." in x["operator"]
    ]
    entry = account | {"billing": "operator"}
    [synced] = (await Buyer(seller.server).call("sync_accounts", accounts=[entry]))["accounts"]
    assert (synced["account_id"], synced["action"]) == (id, "unchanged")


async def test_earlier_buys_are_listed_and_a_change_that_waited_can_be_overtaken(seller, release):
    listed = {each["media_buy_id"]: each["status"] for each in await orders.search(seller.server)}
    assert listed[seller.reply("running")["media_buy_id"]] == "active"
    assert listed[seller.reply("cancel")["media_buy_id"]] == "canceled"
    task = seller.reply("waiting change")
    seller.clock.advance(5)
    lower = {"package_id": seller.then["waiting change"]["request"]["packages"][0]["package_id"]}
    buy = {"media_buy_id": lower["package_id"].partition(".")[0]}
    await Buyer(seller.server).update(buy, packages=[lower | {"budget": 6000}])
    # A request of the first release is found to be overtaken only when it is approved.
    with pytest.raises(AdcpError if release == FIRST else LookupError, match="overtaken"):
        await seller.server.tasks.approve(task["task_id"])
    with pytest.raises(LookupError, match="overtaken"):
        await orders.approve(seller.server, task["task_id"])
