import asyncio
import contextvars
from pathlib import Path

import pytest

from adcp_http import AdcpError, HttpTransportOptions
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery import recording
from adcp_http.seller.media_buys import orders
from tests.seller.buyer import AUCTION, DISPLAY, GUARANTEED, SANDBOX_ACCOUNT, Buyer, banner, in_days
from tests.support.clock import Clock


async def poll(buyer, task):
    return await buyer.call("get_task_status", task_id=task["task_id"], include_result=True)


async def test_a_guaranteed_buy_exists_only_once_it_is_approved(seller, any_buyer):
    task = await any_buyer.running_buy(GUARANTEED)
    assert task["status"] == "submitted"
    assert await any_buyer.listed() == []
    assert [each["task_id"] for each in await orders.pending(seller)] == [task["task_id"]]

    bought = await orders.approve(seller, task["task_id"])
    assert await any_buyer.listed() == [bought["media_buy_id"]]
    with pytest.raises(LookupError, match="already ended"):
        await orders.approve(seller, task["task_id"])


async def test_a_rejected_request_tells_the_buyer_why(seller, buyer):
    task = await buyer.buy(GUARANTEED)
    await orders.reject(seller, task["task_id"], "Sold out")
    polled = await poll(buyer, task)
    assert (polled["status"], polled["error"]["message"]) == ("rejected", "Sold out")
    assert not await orders.pending(seller)


async def test_a_late_approval_keeps_the_price_of_the_request(monkeypatch):
    Path("dearer.toml").write_text(EXAMPLE_CATALOGUE.read_text().replace("35.0", "99.0"))
    before, after = Seller(), Seller(SellerOptions(catalogue="dearer.toml"))
    feed = (await Buyer(before).call("list_products"))["feed_version"]
    order = {"purchases": [GUARANTEED], "start_time": in_days(1), "end_time": in_days(9)}
    task = await Buyer(before).call("buy_products", feed_version=feed, **order)
    await before.close()
    Clock(monkeypatch).advance(2 * 86_400)
    bought = await orders.approve(after, task["task_id"])
    await after.close()
    [purchase] = bought["accepted_proposal"]["commercial_terms"]["purchases"]
    assert purchase["pricing"]["fixed_price"] == 35


async def test_guaranteeing_more_needs_approval_again(seller, any_buyer):
    buy = await orders.approve(seller, (await any_buyer.running_buy(GUARANTEED))["task_id"])
    package = {"package_id": buy["packages"][0]["package_id"], "budget": 9000}
    task = await any_buyer.update(buy, packages=[package])
    assert task["status"] == "submitted"
    assert (await any_buyer.update(buy, paused=True))["total_budget"] == 7000
    await orders.approve(seller, task["task_id"])
    now = await any_buyer.read(buy)
    assert (now["status"], now["total_budget"]) == ("paused", 9000)

    other = await any_buyer.buy()
    assert (await any_buyer.update(other, new_packages=[GUARANTEED]))["status"] == "submitted"


async def test_a_sandbox_buy_never_reaches_the_publisher(seller):
    buy = await Buyer(seller, account=SANDBOX_ACCOUNT).running_buy(GUARANTEED)
    assert (buy["media_buy_status"], buy["sandbox"]) == ("active", True)
    assert [order async for order in orders.orders(seller, ["active"])] == []


async def test_delivery_is_what_the_publisher_recorded(seller, any_buyer, monkeypatch):
    buy = await any_buyer.buy(*(each | {"creatives": [banner()]} for each in (DISPLAY, AUCTION)))
    fixed, auction = (each["package_id"] for each in buy["packages"])
    assert (await any_buyer.delivery(buy))["totals"] == {"impressions": 0, "spend": 0}
    first, second = in_days(0)[:10], in_days(1)[:10]
    with pytest.raises(ValueError, match="has not run on"):
        await recording.record_delivery(seller, fixed, second, {"impressions": 1})
    with pytest.raises(ValueError, match="spend"):
        await recording.record_delivery(seller, auction, first, {"impressions": 1})

    Clock(monkeypatch).advance(86_400)
    await recording.record_delivery(seller, fixed, first, {"impressions": 999})
    await recording.record_delivery(seller, fixed, first, {"impressions": 10_000, "clicks": 7})
    await recording.record_delivery(seller, auction, second, {"impressions": 500, "spend": 1.25})
    report = await any_buyer.delivery(buy)
    assert report["totals"] == {"impressions": 10_500, "clicks": 7, "spend": 46.25}
    assert [day["spend"] for day in report["daily_breakdown"]] == [45, 1.25]
    one_day = await any_buyer.delivery(buy, start_date=first, end_date=second)
    assert [package["spend"] for package in one_day["by_package"]] == [45, 0]

    cut = await any_buyer.update(buy, packages=[{"package_id": fixed, "budget": 44}])
    assert "already spent 45" in cut["adcp_error"]["message"]


async def test_feedback_reaches_the_publisher_with_the_order(seller, any_buyer):
    buy = await any_buyer.running_buy()
    feedback = {
        "measurement_period": {"start": in_days(-1), "end": in_days(0)},
        "performance_index": 1.2,
    }
    await any_buyer.call(
        "provide_performance_feedback", media_buy_id=buy["media_buy_id"], **feedback
    )
    unknown = await any_buyer.refusal("provide_performance_feedback", media_buy_id="x", **feedback)
    [order] = [each async for each in orders.orders(seller, ["active"])]
    assert unknown[0] == "MEDIA_BUY_NOT_FOUND"
    assert order["feedback"][0]["performance_index"] == 1.2
    assert order["creatives"][0]["assets"]["image"]["url"] == "https://a.example/a.png"


async def test_feedback_on_a_reversed_period_is_refused(buyer):
    refused = await buyer.refusal(
        "provide_performance_feedback",
        media_buy_id=(await buyer.buy())["media_buy_id"],
        measurement_period={"start": in_days(0), "end": in_days(-1)},
        performance_index=1,
    )
    assert refused == ("INVALID_REQUEST", "measurement_period")


async def test_spend_over_the_budget_is_recorded_only_if_stated(seller, buyer):
    buy = await buyer.running_buy()
    slot, figures = (buy["packages"][0]["package_id"], in_days(0)[:10]), {"impressions": 250_000}
    with pytest.raises(ValueError, match=r"1,125\.00, over the budget of 1,000\.00"):
        await recording.record_delivery(seller, *slot, figures)
    assert (await buyer.delivery(buy))["totals"] == {"impressions": 0, "spend": 0}
    await recording.record_delivery(seller, *slot, figures | {"spend": 1000})
    assert (await buyer.delivery(buy))["totals"] == figures | {"spend": 1000}


async def test_a_request_whose_dates_have_passed_cannot_be_approved(seller, buyer, monkeypatch):
    task = await buyer.buy(GUARANTEED, end_time=in_days(1))
    Clock(monkeypatch).advance(2 * 86_400)
    with pytest.raises(LookupError, match="lapsed"):
        await orders.approve(seller, task["task_id"])
    assert await buyer.listed(status_filter=["pending_creatives", "completed"]) == []


async def test_the_publishers_review_waits_for_a_change_of_the_buy(seller, buyer):
    bought = await buyer.running_buy(DISPLAY)
    id = bought["media_buy_id"]
    async with seller.turn("ann", media_buy_id=id):
        seller.bind(HttpTransportOptions(turn_wait_seconds=0.05))
        for action in (
            verdicts.review_creative(seller, id, "banner", "rejected", "Off brand"),
            recording.record_delivery(
                seller, bought["packages"][0]["package_id"], in_days(0)[:10], {"impressions": 1}
            ),
        ):
            with pytest.raises(AdcpError, match="still running"):
                await asyncio.create_task(action, context=contextvars.Context())
