from decimal import Decimal

import pytest

from adcp_http.seller.catalogue import editing
from adcp_http.seller.delivery import pacing, recording
from tests.seller.billing.publisher import at, package

WITHOUT_CREATIVE = {"product_id": "display", "pricing_option_id": "cpm", "budget": 1000}


async def test_a_final_figure_stays(publisher):
    buy, id = await publisher.sell()
    await publisher.record(id, None, 1000, final=True)
    before = await publisher.buyer.delivery(buy)
    assert (before["totals"]["spend"], before["is_final"]) == (4.5, True)
    for final in (False, True):
        with pytest.raises(ValueError, match="final through 2027-03-01"):
            await publisher.record(id, None, 9000, final=final)
    publisher.go_to("03-01 10:00")
    assert (await publisher.record(id, None, 1000))["is_final"]
    assert await publisher.buyer.delivery(buy) == before


async def test_a_final_day_closes_those_before_it_and_not_those_after(publisher):
    buy, id = await publisher.sell()
    publisher.go_to("03-04")
    await publisher.record(id, "03-01", 1000)
    await publisher.record(id, "03-03", 1000, final=True)
    for day in ("03-01", "03-02"):
        with pytest.raises(ValueError, match="final through 2027-03-03"):
            await publisher.record(id, day, 5)
    for end, is_final in (("02", True), ("04", True), ("05", False), (None, False)):
        report = await publisher.buyer.delivery(buy, end_date=end and f"2027-03-{end}")
        assert report["is_final"] is is_final
    await publisher.record(id, "03-04", 1000, final=True)
    assert not (await publisher.buyer.delivery(buy, end_date="2027-03-09"))["is_final"]


async def test_a_correction_changes_a_final_figure_and_is_on_record(publisher):
    buy, id = await publisher.sell()
    await publisher.record(id, None, 9000, final=True)
    await publisher.record(id, None, 1000, correction="A typing slip")
    report = await publisher.buyer.delivery(buy)
    assert (report["totals"]["spend"], report["is_final"]) == (4.5, True)
    [action] = await publisher.seller.actions.list(action="delivery.correct")
    assert action.details["reason"] == "A typing slip"
    assert action.details["before"]["impressions"] == 9000


async def test_a_higher_budget_does_not_change_what_a_final_day_cost(publisher):
    buy, id = await publisher.sell(package(budget=10))
    assert (await publisher.record(id, None, 4000, spend=18, final=True))["spend"] == 10
    await publisher.buyer.update(buy, packages=[{"package_id": id, "budget": 100}])
    publisher.go_to("03-02")
    await publisher.record(id, None, 1000)
    days = (await publisher.buyer.delivery(buy))["daily_breakdown"]
    assert [day["spend"] for day in days] == [10, 4.5]


@pytest.mark.parametrize(
    ("wanted", "order", "change"),
    [
        (WITHOUT_CREATIVE, {}, {"canceled": True}),
        (WITHOUT_CREATIVE, {}, None),
        (package(), {"start_time": at("03-01 18:00").isoformat()}, None),
        (package(), {"start_time": at("03-01 18:00").isoformat()}, {"canceled": True}),
        (package(), {"paused": True}, None),
        (package(paused=True), {}, None),
        (package(start_time=at("03-01 18:00").isoformat()), {}, None),
    ],
)
async def test_nothing_is_recorded_for_what_has_not_run(publisher, wanted, order, change):
    buy, id = await publisher.sell(wanted, **order)
    if change:
        await publisher.buyer.update(buy, **change)
    with pytest.raises(ValueError, match="has not run"):
        await publisher.record(id, None, 1000)
    assert (await publisher.buyer.delivery(buy))["totals"] == {"impressions": 0, "spend": 0}


async def test_nothing_is_recorded_for_a_day_of_pause_or_after_a_cancellation(publisher):
    buy, id = await publisher.sell()
    for moment, change in (("03-02 12:00", True), ("03-04 12:00", False)):
        publisher.go_to(moment)
        await publisher.buyer.update(buy, paused=change)
    publisher.go_to("03-05 12:00")
    await publisher.buyer.update(buy, canceled=True)
    publisher.go_to("03-09")
    for day in ("03-01", "03-02", "03-04", "03-05"):
        await publisher.record(id, day, 1000)
    for day in ("02-28", "03-03", "03-06"):
        with pytest.raises(ValueError, match=f"has not run on 2027-{day}"):
            await publisher.record(id, day, 1000)


async def test_days_are_the_publishers(publisher):
    publisher.go_to("03-01 22:00")  # The 2nd in UTC.
    _, id = await publisher.sell(end="03-15")
    assert (await publisher.record(id, None, 1000))["date"] == "2027-03-01"
    publisher.go_to("03-20")
    with pytest.raises(ValueError, match="from 2027-03-01 to 2027-03-14, in America/New_York"):
        await publisher.record(id, "03-15", 1000)
    days = {"start_date": "2027-03-14", "end_date": "2027-03-15"}  # Summer time begins.
    reply = await publisher.buyer.call("get_media_buy_delivery", **days)
    assert reply["reporting_period"] == {
        "start": "2027-03-14T05:00:00Z",
        "end": "2027-03-15T04:00:00Z",
        "timezone": "America/New_York",
    }


@pytest.mark.parametrize(
    ("option", "figures", "spend"),
    [
        ("cpm", {"impressions": 1234}, 5.55),
        ("cpm", {"impressions": 10}, 0.05),
        ("cpc", {"impressions": 10, "clicks": 3}, 1.05),
        ("yen", {"impressions": 1234}, 864),
        ("auction", {"impressions": 1, "spend": 2.675}, 2.68),
    ],
)
async def test_spend_is_rounded_to_the_minor_unit(publisher, option, figures, spend):
    buy, id = await publisher.sell(package(option))
    assert (await publisher.record(id, None, **figures))["spend"] == spend
    report = await publisher.buyer.delivery(buy)
    parts = report["totals"], report["by_package"][0], report["daily_breakdown"][0]
    assert [each["spend"] for each in parts] == [spend] * 3


@pytest.mark.parametrize(
    ("option", "figures", "message"),
    [
        ("cpc", {}, "state the clicks"),
        ("auction", {}, "state the spend"),
        ("flat", {"spend": 5}, "leave the spend out"),
        ("cpm", {"clicks": -1}, "clicks cannot be -1"),
        ("cpm", {"spend": float("nan")}, "spend cannot be nan"),
    ],
)
async def test_figures_that_do_not_fit_the_price_are_refused(publisher, option, figures, message):
    _, id = await publisher.sell(package(option))
    with pytest.raises(ValueError, match=message):
        await publisher.record(id, None, 1000, **figures)


async def test_finalizing_closes_days_without_figures_and_frees_the_unspent_budget(publisher):
    buy, id = await publisher.sell(end="03-04")
    await publisher.record(id, None, 1000)
    publisher.go_to("03-05")
    assert await publisher.credit_used() == 1000
    assert await recording.provisional(publisher.seller, "2027-03-31") == [id]
    closed = await recording.finalize(publisher.seller, id, "2027-03-31")
    assert closed["days_without_figures"] == ["2027-03-02", "2027-03-03"]
    assert (await publisher.buyer.delivery(buy))["is_final"]
    assert await publisher.credit_used() == Decimal("4.50")
    assert await recording.provisional(publisher.seller, "2027-03-31") == []


async def test_delivery_is_shown_against_its_goal(publisher):
    publisher.go_to("03-01 00:00")
    packages = package(impressions=10_000), package(budget=45), package(paused=True)
    buy, id = await publisher.sell(*packages, end="03-11")
    publisher.go_to("03-03 12:00")
    await publisher.record(id, "03-01", 1000)
    await publisher.record(id, "03-02", 700)
    await publisher.record(buy["packages"][1]["package_id"], "03-01", 1000)
    behind, on_track, idle = await pacing.pace(publisher.seller, buy["media_buy_id"])
    assert [(day.delivered, day.expected) for day in behind.days] == [(1000, 1000), (1700, 2000)]
    assert (on_track.goal_metric, on_track.expected) == ("spend", Decimal("4.50"))
    assert [each.under_delivering for each in (behind, on_track)] == [True, False]
    assert [each.late_to_start for each in (behind, idle)] == [False, True]
    publisher.go_to("03-04 12:00")
    paces = await pacing.pace(publisher.seller, buy["media_buy_id"])
    assert [each.figures_overdue for each in paces] == [False, True, False]


async def test_a_day_of_an_earlier_time_zone_can_still_be_corrected(publisher):
    publisher.go_to("03-01 22:00")  # In Paris it is the 2nd.
    _, id = await publisher.sell()
    await publisher.record(id, "03-01", 100_000, final=True)
    await editing.change_publisher(publisher.seller, {"timezone": "Europe/Paris"})
    await publisher.record(id, "03-01", 1000, correction="Two zeros too many")
    assert [each.net for each in await publisher.issue()] == [Decimal("4.50")]
