"""What a buyer can set on a buy, and what it is told."""

from functools import partial
from pathlib import Path

import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.media_buys import orders
from tests.seller.buyer import AUCTION, DISPLAY, Buyer, in_days
from tests.support.clock import Clock


def change(buy, number=0, **fields):
    return {"packages": [{"package_id": buy["packages"][number]["package_id"], **fields}]}


def usd(amount):
    return {"amount": amount, "currency": "USD"}


def refusal(reply):
    return reply["adcp_error"]["code"], reply["adcp_error"].get("field")


async def test_targeting_is_patched_in_3_2_and_replaced_before(any_buyer):
    first = {"geo_countries": ["US"], "device_type": ["mobile"]}
    buy = await any_buyer.buy(DISPLAY | {"targeting_overlay": first})
    await any_buyer.update(buy, **change(buy, targeting_overlay={"device_type": ["desktop"]}))
    kept = {"geo_countries": ["US"]} if any_buyer.release == "3.2" else {}
    [package] = (await any_buyer.read(buy))["packages"]
    assert package["targeting_overlay"] == kept | {"device_type": ["desktop"]}


async def test_a_patch_is_judged_with_what_it_keeps_and_null_clears(buyer):
    buy = await buyer.buy(DISPLAY | {"targeting_overlay": {"geo_countries": ["US", "CA"]}})
    patch = {"geo_countries_exclude": ["US"]}
    refused = await buyer.update(buy, **change(buy, targeting_overlay=patch))
    assert "US is in both" in refused["adcp_error"]["message"]
    control = change(buy, targeting_overlay=patch | {"geo_countries": None})
    await buyer.call("control_media_buy", media_buy_id=buy["media_buy_id"], revision=1, **control)
    assert (await buyer.read(buy))["packages"][0]["targeting_overlay"] == patch


@pytest.mark.parametrize(
    ("overlay", "field", "named"),
    [
        ({"geo_regions": ["US-CA", "US-ZZZ"]}, "geo_regions[1]", "US-ZZZ"),
        ({"geo_regions_exclude": ["US-ZZZ"]}, "geo_regions_exclude[0]", "US-ZZZ"),
        ({"geo_countries": ["UK"]}, "geo_countries[0]", "write GB"),
        ({"geo_countries_exclude": ["ZZ"]}, "geo_countries_exclude[0]", "ZZ"),
        (
            {"geo_countries": ["US", "CA"], "geo_countries_exclude": ["US"]},
            "geo_countries_exclude",
            "US",
        ),
        (
            {"geo_regions": ["US-CA"], "geo_regions_exclude": ["US-CA"]},
            "geo_regions_exclude",
            "US-CA",
        ),
        ({"geo_regions": ["US-CA", "CA-ON"], "geo_countries_exclude": ["US"]}, "geo_regions", "US"),
        ({"device_type": ["ctv"], "device_type_exclude": ["ctv"]}, "device_type_exclude", "ctv"),
        (
            {"daypart_targets": [{"days": ["monday"], "start_hour": 22, "end_hour": 6}]},
            "daypart_targets[0].end_hour",
            "two entries",
        ),
    ],
)
async def test_targeting_that_cannot_be_meant_is_refused(buyer, overlay, field, named):
    order = buyer.order(DISPLAY | {"targeting_overlay": overlay})
    reply = await buyer.send("create_media_buy", **order)
    assert refusal(reply) == ("INVALID_REQUEST", f"packages[0].targeting_overlay.{field}")
    assert named in reply["adcp_error"]["message"]


@pytest.mark.parametrize(
    ("budgets", "total", "expected"),
    [
        ([1000, 1000], 4000, [2000, 2000]),
        ([1000, 1000, 1000], 100, [33.33, 33.34, 33.33]),
        ([0.1, 0.2], 0.6, [0.2, 0.4]),
    ],
)
async def test_a_total_alone_scales_every_open_package(buyer, budgets, total, expected):
    buy = await buyer.buy(*(DISPLAY | {"budget": each} for each in [7, *budgets]))
    await buyer.update(buy, **change(buy, canceled=True))
    reply = await buyer.update(buy, total_budget=usd(total))
    assert [each["budget"] for each in reply["affected_packages"]] == expected
    now = await buyer.read(buy)
    assert [each["budget"] for each in now["packages"]] == [7, *expected]
    assert now["total_budget"] == total


async def test_a_total_that_does_not_fit_changes_nothing(buyer):
    buy = await buyer.buy(DISPLAY, DISPLAY | {"budget": 1})
    for request, code in [
        ({"total_budget": usd(1)}, "BUDGET_TOO_LOW"),
        ({"total_budget": usd(1001) | {"currency": "EUR"}}, "VALIDATION_ERROR"),
        ({"total_budget": usd(1001), **change(buy, budget=5)}, "VALIDATION_ERROR"),
        ({"total_budget": usd(1e300)}, "INVALID_REQUEST"),
        ({"total_budget": usd(10**500)}, "INVALID_REQUEST"),
    ]:
        assert refusal(await buyer.update(buy, **request)) == (code, "total_budget")
    assert (await buyer.read(buy))["revision"] == 1


@pytest.mark.parametrize(
    ("package", "old", "new"),
    [
        (DISPLAY, "fixed_price = 4.5", "fixed_price = 9.0"),
        (AUCTION, "floor_price = 2.0", "floor_price = 3.0"),
        (DISPLAY, '"display_run_of_site"', '"withdrawn"'),
    ],
)
async def test_an_old_price_covers_only_what_was_booked(package, old, new):
    Path("later.toml").write_text(EXAMPLE_CATALOGUE.read_text().replace(old, new))
    before, after = Seller(), Seller(SellerOptions(catalogue="later.toml"))
    buy = await Buyer(before).buy(package)
    await before.close()
    buyer = Buyer(after)
    for more in change(buy, budget=100_000), {"total_budget": usd(100_000)}:
        assert refusal(await buyer.update(buy, **more))[0] == "REQUOTE_REQUIRED"
    assert (await buyer.update(buy, **change(buy, budget=900)))["total_budget"] == 900
    await after.close()


async def test_a_bid_that_bought_more_cannot_go_back_to_the_old_floor():
    Path("later.toml").write_text(EXAMPLE_CATALOGUE.read_text().replace("= 2.0", "= 5.0"))
    before, after = Seller(), Seller(SellerOptions(catalogue="later.toml"))
    buy = await Buyer(before).buy(AUCTION | {"budget": 0.01})
    await before.close()
    update = partial(Buyer(after).update, buy)
    assert (await update(**change(buy, budget=100_000, bid_price=6)))["total_budget"] == 100_000
    assert refusal(await update(**change(buy, bid_price=2)))[0] == "REQUOTE_REQUIRED"
    assert (await update(**change(buy, bid_price=5)))["affected_packages"][0]["bid_price"] == 5
    await after.close()


async def test_the_reply_echoes_the_name_and_the_governance_context(seller, any_buyer):
    buyer = any_buyer
    given = {"name": "Spring sale", "governance_context": "gov-token-1"}
    buy = await buyer.buy(**given)
    assert given.items() <= buy.items()
    assert given.items() <= (await buyer.update(buy, paused=True)).items()
    await buyer.update(buy, paused=False, governance_context="gov-token-2")
    assert (await orders.order(seller, buy["media_buy_id"]))["governance_context"] == "gov-token-2"

    buyer.release = "3.2"
    order = {"purchases": [DISPLAY], "start_time": "asap", "end_time": in_days(9)}
    order["name"] = given["name"]
    order["feed_version"] = (await buyer.call("list_products"))["feed_version"]
    bought = await buyer.call("buy_products", daily_budget_cap=50, **order)
    assert bought["name"] == "Spring sale"
    assert bought["accepted_proposal"]["commercial_terms"]["daily_budget_cap"] == 50


async def test_the_buyer_is_told_when_creatives_are_due(any_buyer):
    start = in_days(3)
    buy = await any_buyer.buy(start_time=start)
    assert buy["creative_deadline"] == (await any_buyer.read(buy))["creative_deadline"] == start


async def test_daily_caps_are_kept_shown_and_removed(buyer):
    buy = await buyer.buy(DISPLAY | {"daily_budget_cap": 20}, daily_budget_cap=50)
    assert (buy["daily_budget_cap"], buy["packages"][0]["daily_budget_cap"]) == (50, 20)
    await buyer.update(buy, daily_budget_cap=40, **change(buy, daily_budget_cap=None))
    now = await buyer.read(buy)
    assert (now["daily_budget_cap"], now["packages"][0].get("daily_budget_cap")) == (40, None)


async def test_bank_details_are_never_shown(seller, buyer):
    entity = {"legal_name": "Payer Ltd", "bank": {"account_holder": "secret-holder"}}
    buy = await buyer.buy(invoice_recipient=entity)
    shown = [buy, await buyer.read(buy), await orders.order(seller, buy["media_buy_id"])]
    assert [each["invoice_recipient"] for each in shown] == [{"legal_name": "Payer Ltd"}] * 3
    assert shown[2]["billed_to"] == "Payer Ltd"


async def test_nothing_is_passed_over_in_silence(any_buyer):
    buy = await any_buyer.running_buy()
    for request, field in [
        ({"budget": 500}, "budget"),
        ({"cancellation_reason": "No longer needed"}, "cancellation_reason"),
        ({"po_number": "another"}, "po_number"),
        (change(buy, bidding={"max_bid": 1}), "packages[0].bidding.max_bid"),
        (change(buy, start_time=in_days(1)), "packages[0].start_time"),
        (change(buy, end_time=in_days(-1)), "packages[0].end_time"),
    ]:
        assert refusal(await any_buyer.update(buy, **request))[1] == field
    [warning] = (await any_buyer.update(buy, canceled=True, paused=True))["warnings"]
    assert warning["message"].endswith("not: paused")


@pytest.mark.parametrize("field", ["total_budget", "daily_budget_cap", "name", "budget_allocation"])
async def test_a_later_releases_field_is_checked_in_an_earlier_one(seller, field):
    buyer = Buyer(seller, release="3.1")
    reply = await buyer.update(await buyer.buy(), **{field: [5]})
    assert refusal(reply) == ("INVALID_REQUEST", field)


async def test_a_cut_leaves_room_for_the_days_that_ran_with_no_figures(buyer, monkeypatch):
    clock = Clock(monkeypatch, stopped_at=1_893_456_000)  # 2030-01-01, at midnight
    buy = await buyer.running_buy(end_time="2030-01-11T00:00:00Z")
    clock.advance(5.5 * 86_400)
    assert "adcp_error" not in await buyer.update(buy, **change(buy, budget=600))
    assert "adcp_error" not in await buyer.update(buy, end_time="2031-01-01T00:00:00Z")
    error = (await buyer.update(buy, **change(buy, budget=599)))["adcp_error"]
    assert (error["code"], "600.00 USD" in error["message"]) == ("BUDGET_TOO_LOW", True)


async def test_a_buy_with_a_daily_cap_says_whose_days_they_are(buyer):
    assert "budget_cap_timezone" not in await buyer.buy()
    buy = await buyer.buy(DISPLAY | {"daily_budget_cap": 80})
    assert buy["budget_cap_timezone"] == (await buyer.read(buy))["budget_cap_timezone"] == "UTC"


async def test_a_bidding_policy_is_read_back_as_it_was_sent(seller, buyer):
    async def shown():
        package = (await buyer.read(buy))["packages"][0]
        [order] = (await orders.order(seller, buy["media_buy_id"]))["packages"]
        return package.get("bidding"), package.get("bid_price"), order["price"]

    buy = await buyer.buy(AUCTION | {"bidding": {"max_bid": 9}})
    assert await shown() == ({"max_bid": 9}, None, 9)
    await buyer.update(buy, **change(buy, bid_price=8))
    assert await shown() == (None, 8, 8)
    await buyer.update(buy, **change(buy, bidding={"automatic": True}))
    assert await shown() == ({"automatic": True}, None, 2)
    await buyer.update(buy, **change(buy, bidding=None))
    assert await shown() == (None, 2, 2)

    earlier = Buyer(seller, release="3.1")
    both = await earlier.update(buy, **change(buy, bidding={"max_bid": 9}, bid_price=8))
    assert refusal(both)[1] == "packages[0].bid_price"
    fixed = buyer.order(DISPLAY | {"bidding": {"bid_amount": 1}})
    assert (await buyer.refusal("create_media_buy", **fixed))[1] == "packages[0].bidding.bid_amount"
