import pytest

from tests.seller.billing.publisher import at, package
from tests.seller.buyer import Buyer

TOOL = "get_media_buy_delivery"


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
async def test_currencies_are_never_added(publisher, release):
    for option, budget in (("cpm", 1000), ("yen", 100_000)):
        _, id = await publisher.sell(package(option, budget))
        await publisher.record(id, None, 100_000)
    reply = await Buyer(publisher.seller, release=release).call(TOOL)
    rows = {row["currency"]: row["totals"]["spend"] for row in reply["media_buy_deliveries"]}
    assert rows == {"USD": 450, "JPY": 70_000}
    assert "aggregated_totals" not in reply
    assert ("currency" in reply) == (release != "3.2")  # Their schemas require it.


@pytest.mark.parametrize("release", ["3.1", "3.2"])
async def test_a_granularity_that_no_product_declares_is_refused(publisher, release):
    buyer = Buyer(publisher.seller, release=release)
    [product] = (await buyer.call("get_products", buying_mode="wholesale"))["products"]
    assert product["reporting_capabilities"]["windowed_pull_granularities"] == ["daily", "monthly"]
    refused = await buyer.refusal(TOOL, time_granularity="hourly")
    assert refused == ("UNSUPPORTED_GRANULARITY", "time_granularity")


async def test_windows_cover_the_range_with_no_gap(publisher):
    buy, id = await publisher.sell()
    publisher.go_to("04-02")
    await publisher.record(id, "03-31", 1000, final=True)
    await publisher.record(id, "04-01", 2000)

    async def windows(granularity, **more):
        asked = {"time_granularity": granularity, "include_window_breakdown": True} | more
        found = (await publisher.buyer.delivery(buy, **asked)).get("windows", ())
        return [(w["window_start"][5:13], w["totals"]["spend"], w["is_final"]) for w in found]

    assert await windows("monthly") == [("03-01T05", 4.5, True), ("04-01T04", 9, False)]
    assert await windows("daily", start_date="2027-03-30", end_date="2027-04-02") == [
        ("03-30T04", 0, True),
        ("03-31T04", 4.5, True),
        ("04-01T04", 9, False),
    ]
    assert await windows("daily", include_window_breakdown=False) == []
    endless = {"time_granularity": "daily", "include_window_breakdown": True}
    refused = await publisher.buyer.refusal(TOOL, end_date="8000-01-01", **endless)
    assert refused == ("INVALID_REQUEST", "include_window_breakdown")
    assert (await publisher.buyer.refusal(TOOL, end_date="9999-12-31"))[1] == "end_date"


async def test_only_the_metrics_asked_for_are_given(publisher):
    buy, id = await publisher.sell()
    await publisher.record(id, None, 1000, clicks=3, completed_views=2)
    asked = {"requested_metrics": ["clicks", "reach"], "include_package_daily_breakdown": True}
    report = await publisher.buyer.delivery(buy, **asked)
    assert report["totals"] == {"impressions": 1000, "spend": 4.5, "clicks": 3}
    assert "completed_views" not in str(report)


async def test_an_auctions_rate_is_what_it_came_to(publisher):
    buy, id = await publisher.sell(package("auction", bid_price=9))
    await publisher.record(id, None, 2000, spend=5)
    assert (await publisher.buyer.delivery(buy))["by_package"][0]["rate"] == 2.5


async def test_a_fee_is_spent_day_by_day(publisher):
    buy, id = await publisher.sell(package("flat"), end="03-04")
    await publisher.record(id, None, 50_000)
    publisher.go_to("03-09")
    report = await publisher.buyer.delivery(buy)
    assert report["totals"] == {"impressions": 50_000, "spend": 1000}
    assert [day["spend"] for day in report["daily_breakdown"]] == [333.33, 333.34, 333.33]


async def test_feedback_names_a_real_creative_and_can_be_replaced(publisher):
    buy, _ = await publisher.sell()
    period = {"start": at("03-01").isoformat(), "end": at("03-02").isoformat()}
    tool, buyer = "provide_performance_feedback", publisher.buyer
    given = {"media_buy_id": buy["media_buy_id"], "measurement_period": period}
    given["performance_index"] = 1
    assert (await buyer.refusal(tool, creative_id="no", **given))[0] == "CREATIVE_NOT_FOUND"
    first = (await buyer.call(tool, creative_id="banner", **given))["feedback_id"]
    await buyer.call(tool, supersedes_feedback_id=first, **given | {"performance_index": 2})
    again = await buyer.refusal(tool, supersedes_feedback_id=first, **given)
    assert again == ("REFERENCE_NOT_FOUND", "supersedes_feedback_id")
    kept = publisher.seller.store_for("ann").each("feedback")
    assert [each["performance_index"] async for each in kept] == [2]
