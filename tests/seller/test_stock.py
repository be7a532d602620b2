import asyncio
import json
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest

from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.catalogue import editing, rate_card
from adcp_http.seller.delivery.orders import unsettled_orders
from adcp_http.seller.media_buys import export, orders
from adcp_http.seller.stock import calendar
from tests.seller.buyer import Buyer, banner
from tests.support.clock import Clock
from tests.support.rpc import Rpc
from tests.support.samples import buy_request
from tests.support.worker import Worker

TAKEOVER = {"product_id": "takeover", "pricing_option_id": "flat", "budget": 2400}
SKIN = TAKEOVER | {"product_id": "skin"}
UNAVAILABLE = ("PRODUCT_UNAVAILABLE", "packages")


def catalogue(timezone="UTC", *, limited=True):
    def product(id, price, limit, **more):
        named = {"product_id": id, "name": id, "description": id, "channels": ["display"]}
        more |= limit if limited else {}
        return named | {"formats": ["display_300x250"], "pricing_options": price, **more}

    flat = [{"pricing_option_id": "flat", "pricing_model": "flat_rate", "fixed_price": 2400}]
    counted = [
        {"pricing_option_id": "cpm", "fixed_price": 10},
        {"pricing_option_id": "cpc", "pricing_model": "cpc", "fixed_price": 1},
    ]
    publisher = {"name": "News", "domain": "news.example", "currency": "USD", "timezone": timezone}
    size = {"width": 300, "height": 250}
    file = {
        "publisher": publisher | {"agent_url": "https://sales.news.example/mcp"},
        "formats": [{"id": "display_300x250", "name": "Box", "kind": "image", **size}],
        "products": [
            product("takeover", flat, {"exclusive": True}, delivery_type="guaranteed"),
            product("skin", flat, {"exclusive": True}),
            product("box", counted, {"daily_impressions": 10_000}),
        ],
    }
    path = Path(f"catalogue-{limited}.json").absolute()
    path.write_text(json.dumps(file))
    return path


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, datetime(2030, 3, 1, 12, tzinfo=UTC).timestamp())


@pytest.fixture
async def open_seller(clock):
    opened = []

    def open_seller(*arguments, store="memory://", **how):
        opened.append(Seller(SellerOptions(catalogue=catalogue(*arguments, **how)), store=store))
        return opened[-1]

    yield open_seller
    for seller in opened:
        await seller.close()


@pytest.fixture
def seller(open_seller):
    return open_seller()


def march(day):
    return date(2030, 3, 1) + timedelta(day - 1)


def on(first, last=None):
    after = march((last or first) + 1)
    return {"start_time": f"{march(first)}T00:00:00Z", "end_time": f"{after}T00:00:00Z"}


def box(impressions):
    return {"product_id": "box", "pricing_option_id": "cpm", "budget": impressions / 100}


async def error_of(buyer, *packages, **changes):
    return (await buyer.send("create_media_buy", **buyer.order(*packages, **changes)))["adcp_error"]


async def left(seller, first, last, product_id="box"):
    [stock] = await calendar.calendar(seller, march(first), march(last), product_id=product_id)
    return [day.impressions_left if stock.daily_impressions else day.is_free for day in stock.days]


async def test_an_exclusive_day_is_sold_once_and_a_refusal_names_the_free_days(seller, any_buyer):
    await any_buyer.buy(SKIN, **on(10, 11))
    await any_buyer.buy(SKIN, **on(14))
    error = await error_of(Buyer(seller, "bob"), SKIN, **on(11, 14))
    assert error["message"] == (
        "skin is taken on 2030-03-11, 2030-03-14. "
        "Free: 2030-03-12 to 2030-03-13, from 2030-03-15 on"
    )
    assert error["details"]["available"][1] == {"start_date": "2030-03-15"}
    await Buyer(seller, "bob").buy(SKIN, **on(12, 13))


async def test_one_order_cannot_have_a_day_twice(buyer):
    assert (await error_of(buyer, SKIN, SKIN, **on(10)))["code"] == "PRODUCT_UNAVAILABLE"
    await buyer.buy(SKIN | on(10), SKIN | on(11), **on(10, 11))


async def test_days_are_the_publishers(open_seller):
    buyer = Buyer(open_seller("America/New_York"))
    # The clocks go forward on the 10th, which so has 23 hours.
    await buyer.buy(SKIN, start_time="2030-03-10T05:00:00Z", end_time="2030-03-11T04:00:00Z")
    assert await left(buyer.seller, 9, 11, "skin") == [True, False, True]
    error = await error_of(buyer, SKIN, **on(11))
    assert error["details"]["unavailable"] == [
        dict.fromkeys(("start_date", "end_date"), "2030-03-10")
    ]


@pytest.mark.parametrize("ending", ["approved", "rejected", "lapsed"])
async def test_a_waiting_order_holds_its_days_until_it_ends(seller, buyer, clock, ending):
    task = await buyer.buy(TAKEOVER, **on(2, 200))
    bob = Buyer(seller, "bob")
    assert await bob.refusal("create_media_buy", **bob.order(TAKEOVER, **on(200))) == UNAVAILABLE
    if ending == "approved":
        await orders.approve(seller, task["task_id"])
    elif ending == "rejected":
        await orders.reject(seller, task["task_id"], "No")
    else:
        clock.advance(201 * 86_400)
    assert await left(seller, 200, 200, "takeover") == [ending != "approved"]


async def test_a_waiting_change_holds_the_days_that_it_adds(seller, buyer):
    buy = await orders.approve(seller, (await buyer.buy(TAKEOVER, **on(10)))["task_id"])
    task = await buyer.update(buy, end_time=on(12)["end_time"])
    assert await left(seller, 9, 13, "takeover") == [True, False, False, False, True]
    await orders.reject(seller, task["task_id"], "No")
    assert await left(seller, 9, 13, "takeover") == [True, False, True, True, True]


async def test_impressions_are_spread_over_the_days_and_never_oversold(seller, buyer):
    await buyer.buy(box(10_000), **on(10, 12))
    await buyer.buy(box(20_000), **on(10, 12))
    assert await left(seller, 9, 13) == [10_000, 0, 0, 0, 10_000]
    error = await error_of(buyer, box(1_000), **on(12, 13))
    assert error["message"].startswith("box has too few impressions on 2030-03-12: 0 are left")


async def test_a_change_takes_and_frees_stock(seller, buyer):
    buy = await buyer.buy(box(8_000), **on(10, 11))
    await buyer.buy(box(5_000), **on(11))
    package = {"package_id": buy["packages"][0]["package_id"]}
    refused = await buyer.update(buy, packages=[package | {"budget": 101}])
    assert refused["adcp_error"]["code"] == "PRODUCT_UNAVAILABLE"
    await buyer.update(buy, end_time=on(10)["end_time"])
    assert await left(seller, 10, 11) == [2_000, 5_000]
    await buyer.update(buy, canceled=True)
    assert await left(seller, 10, 11) == [10_000, 5_000]


async def test_a_late_rise_must_fit_the_days_that_are_left(seller, buyer, clock):
    buy = await buyer.buy(box(10_000) | {"creatives": [banner()]}, **on(2, 11))
    clock.advance(10 * 86_400)
    package = {"package_id": buy["packages"][0]["package_id"]}
    assert "adcp_error" in await buyer.update(buy, packages=[package | {"budget": 191}])
    assert "adcp_error" not in await buyer.update(buy, packages=[package | {"budget": 190}])
    assert await left(seller, 10, 11) == [9_000, 0]


async def test_clicks_from_a_limited_product_need_a_goal(seller, buyer):
    clicks = box(100) | {"pricing_option_id": "cpc"}
    assert "impressions" in (await error_of(buyer, clicks, **on(10)))["message"]
    await buyer.buy(clicks | {"impressions": 4_000}, **on(10))
    assert await left(seller, 10, 10) == [6_000]


async def test_a_block_takes_stock_until_it_is_removed(seller, buyer):
    some = await calendar.block(seller, "box", march(10), march(11), daily_impressions=3_000)
    await calendar.block(seller, "box", march(12), march(12), note="Sold by phone")
    assert await left(seller, 10, 13) == [7_000, 7_000, 0, 10_000]
    assert (await error_of(buyer, box(7_001), **on(10)))["code"] == "PRODUCT_UNAVAILABLE"
    with pytest.raises(ValueError, match="too few impressions on 2030-03-11"):
        await calendar.block(seller, "box", march(11), march(11))
    await calendar.unblock(seller, "box", some)
    buy = await buyer.buy(box(10_000), **on(10))
    with pytest.raises(LookupError, match="has no block"):
        await calendar.unblock(seller, "box", buy["media_buy_id"])
    with pytest.raises(LookupError, match=r"Did you mean skin\?"):
        await calendar.block(seller, "skn", march(10), march(10))


async def test_orders_from_before_a_product_had_a_limit_count(open_seller, sqlite_url):
    earlier = Buyer(open_seller(limited=False, store=sqlite_url))
    twice = [await earlier.buy(SKIN, **on(10)) for _ in range(2)]
    await earlier.buy(TAKEOVER, **on(11))
    seller = open_seller(store=sqlite_url)
    assert await left(seller, 10, 11, "skin") == [False, True]
    assert await left(seller, 10, 11, "takeover") == [True, False]
    # A worker that has not seen the limit yet still writes its orders in.
    await earlier.buy(SKIN, **on(12))
    assert await left(seller, 12, 12, "skin") == [False]
    assert "adcp_error" not in await Buyer(seller).update(twice[0], end_time=on(11)["end_time"])


async def test_a_sandbox_order_takes_nothing(seller):
    tester = Buyer(seller, account=buy_request()["account"] | {"sandbox": True})
    await tester.buy(SKIN, **on(10))
    assert await left(seller, 10, 10, "skin") == [True]


async def test_a_search_with_dates_shows_what_is_left(any_buyer):
    await any_buyer.buy(SKIN, box(4_000), **on(11))
    assert await any_buyer.found(
        filters={"start_date": "2030-03-11", "end_date": "2030-03-11"}
    ) == [
        "takeover",
        "box",
    ]
    dates = {"start_date": "2030-03-10", "end_date": "2030-03-13"}
    reply = await any_buyer.call("get_products", buying_mode="wholesale", filters=dates)
    _, skin, counted = (product["forecast"]["points"] for product in reply["products"])
    assert [point["label"] for point in skin] == [
        "2030-03-10: available",
        "2030-03-11: unavailable",
        "2030-03-12 to 2030-03-13: available",
    ]
    assert [point["metrics"]["impressions"]["mid"] for point in counted] == [10_000, 6_000, 20_000]


async def test_a_horizon_is_cut_into_windows_and_keeps_a_product_that_is_sold_out(buyer):
    await buyer.buy(SKIN, **on(11))
    criteria = {"product_ids": ["skin"], "offer_filters": {"availability_horizon": on(11)}}
    [skin] = (await buyer.call("list_products", criteria=criteria))["products"]
    [point] = skin["forecast"]["points"]
    assert point["availability_status"] == "unavailable"
    assert point["dimensions"][0]["end_time"] == "2030-03-12T00:00:00+00:00"


async def test_random_orders_are_taken_just_when_they_fit(seller, buyer):
    chance, booked = random.Random(7), {}
    for _ in range(150):
        if booked and chance.random() < 0.3:
            del booked[id := chance.choice(sorted(booked))]
            await buyer.update({"media_buy_id": id}, canceled=True)
            continue
        first, days, daily = (
            chance.randint(2, 12),
            chance.randint(1, 5),
            chance.randint(1, 6) * 1000,
        )
        wanted = Counter(dict.fromkeys(range(first, first + days), daily))
        order = buyer.order(box(daily * days), **on(first, first + days - 1))
        reply = await buyer.send("create_media_buy", **order)
        assert ("media_buy_id" in reply) == (max(sum(booked.values(), wanted).values()) <= 10_000)
        if "media_buy_id" in reply:
            booked[reply["media_buy_id"]] = wanted
    sold = sum(booked.values(), Counter())
    assert await left(seller, 2, 16) == [10_000 - sold[day] for day in range(2, 17)]


@pytest.mark.slow
async def test_fifty_buyers_on_two_workers_get_one_day_once_and_no_more_than_there_is(
    tmp_path, store_url
):
    names = [f"buyer{number}" for number in range(50)]
    settings = {
        "MCP_STORE_URL": store_url,
        "MCP_CATALOGUE": catalogue(),
        "MCP_AUTH_TOKENS": ",".join(f"{name}:{name}-token" for name in names),
        "MCP_RATE_LIMIT_MAX": 0,
    }

    async def order(url, name, package):
        async with Rpc(url, token=f"{name}-token") as rpc:
            reply = await rpc.call("create_media_buy", buy_request(packages=[package], **on(10)))
        return reply.get("adcp_error", {}).get("code", "taken")

    with Worker(tmp_path, **settings) as one, Worker(tmp_path, **settings) as two:
        for package, fitting in (SKIN, 1), (TAKEOVER, 1), (box(1_400), 7):
            racing = (order((one, two)[n % 2].url, name, package) for n, name in enumerate(names))
            outcomes = Counter(await asyncio.gather(*racing))
            assert outcomes == {"taken": fitting, "PRODUCT_UNAVAILABLE": 50 - fitting}


@pytest.mark.parametrize("zone", ["Pacific/Auckland", "America/New_York"])
async def test_the_ends_of_the_calendar_have_a_day_in_every_zone(open_seller, zone):
    buyer = Buyer(seller := open_seller(zone))
    horizon = {"start_time": "0001-01-01T00:00:00Z", "end_time": "9999-12-31T23:59:59Z"}
    assert len(await buyer.found(filters={"availability_horizon": horizon})) == 3
    assert len(await buyer.found(filters={"start_date": "9999-12-31"})) == 3

    box = {"product_id": "box", "pricing_option_id": "cpm", "budget": 10}
    buy = await buyer.buy(box, start_time="9999-12-31T22:00:00Z", end_time=horizon["end_time"])
    assert "9999-" in "".join([line async for line in export.as_csv(seller)])
    await buyer.update(buy, canceled=True)
    await seller.jobs.run("settle_buys")
    assert [each async for each in unsettled_orders(seller)] == []


async def take_all_off_sale(seller):
    card = b"id,name,channels,formats,price\nother,Other,display,Box,10"
    await rate_card.apply(seller, card, (await rate_card.preview(seller, card)).confirmation)


async def test_a_product_that_has_gone_off_sale_still_sells_no_day_twice(seller, buyer):
    buy = await buyer.buy(SKIN, **on(10))
    await Buyer(seller, "bob").buy(SKIN, **on(12))
    await take_all_off_sale(seller)

    error = (await buyer.update(buy, end_time=on(12)["end_time"]))["adcp_error"]
    assert error["message"] == "skin is off sale, so no more of it can be had on 2030-03-12"
    task = await buyer.update(buy, end_time=on(11)["end_time"])
    await orders.approve(seller, task["task_id"])
    assert (await buyer.read(buy))["end_time"] == on(11)["end_time"]


async def test_an_order_for_a_product_off_sale_takes_no_more_a_day_than_it_has(seller, buyer):
    async def short(**changes):
        reply = await buyer.update(buy, **changes)
        return reply.get("adcp_error", {}).get("message", "").partition(" on ")[2]

    def goal(impressions):
        return [{"package_id": buy["packages"][0]["package_id"], "impressions": impressions}]

    buy = await buyer.buy(box(90_000) | {"impressions": 6000}, **on(10, 12))
    await Buyer(seller, "bob").buy(box(16_000), **on(12, 13))
    await take_all_off_sale(seller)

    assert await short(packages=goal(6003)) == "2030-03-10 to 2030-03-12"
    assert await short(**on(10, 11)) == "2030-03-10 to 2030-03-11"
    assert await short(**on(10, 13)) == "2030-03-13"
    assert await short(packages=goal(10_000), **on(8, 12)) == ""
    assert await short(packages=goal(4000), **on(20, 21)) == ""


async def test_a_new_end_takes_again_what_was_booked_for_days_that_did_not_run(
    seller, buyer, clock
):
    buy = await buyer.buy(box(30_000), **on(2, 4))
    await Buyer(seller, "bob").buy(box(5_000), **on(8))
    clock.advance(5 * 86_400)  # Its flight passes with no creative.
    refused = await buyer.update(buy, end_time=on(8)["end_time"])
    assert refused["adcp_error"]["code"] == "PRODUCT_UNAVAILABLE"
    await buyer.update(buy, end_time=on(11)["end_time"])
    assert await left(seller, 6, 12) == [5_000, 5_000, 0, 5_000, 5_000, 5_000, 10_000]


async def test_a_change_that_waits_holds_nothing_for_a_canceled_package(seller, buyer):
    task = await buyer.buy(
        TAKEOVER | on(10), TAKEOVER | {"start_time": on(11)["start_time"]}, **on(10, 11)
    )
    buy = await orders.approve(seller, task["task_id"])
    await buyer.update(buy, end_time=on(12)["end_time"])
    await buyer.update(buy, new_packages=[box(100)])
    for package, free in zip(buy["packages"], ([True, False, False], [True] * 3), strict=True):
        await buyer.update(buy, packages=[{"package_id": package["package_id"], "canceled": True}])
        assert await left(seller, 10, 12, "takeover") == free


async def test_two_changes_of_one_buy_cannot_hold_the_same_day(seller, buyer):
    buy = await buyer.buy(box(100), **on(10, 11))
    first = await buyer.update(buy, new_packages=[TAKEOVER | on(10)])
    again = await buyer.update(buy, new_packages=[TAKEOVER | on(10)])
    assert again["adcp_error"]["code"] == "PRODUCT_UNAVAILABLE"
    other = await buyer.update(buy, new_packages=[TAKEOVER | on(11)])
    for task in other, first:
        await orders.approve(seller, task["task_id"])
        assert await left(seller, 10, 11, "takeover") == [False, False]


async def test_a_day_that_ran_before_a_cancellation_counts_when_a_limit_is_set(
    open_seller, sqlite_url
):
    before = open_seller(store=sqlite_url, limited=False)
    await agreements.agree(before, "ann", trusts_creatives=True)
    buy = await Buyer(before).running_buy(SKIN, **on(1, 2) | {"start_time": "asap"})
    await Buyer(before).update(buy, canceled=True)
    assert await left(open_seller(store=sqlite_url), 1, 2, "skin") == [False, True]


async def test_all_that_is_shown_as_left_can_be_booked(seller, buyer):
    await buyer.buy(box(10_000), **on(10, 12))
    dates = {"start_date": str(march(10)), "end_date": str(march(10))}
    found = await buyer.call("get_products", buying_mode="wholesale", filters=dates)
    [forecast] = [each["forecast"] for each in found["products"] if each["product_id"] == "box"]
    assert forecast["points"][0]["metrics"] == {"impressions": {"mid": 6_666}}
    assert await left(seller, 10, 10) == [6_666]
    assert "6,666 are left" in (await error_of(buyer, box(6_667), **on(10)))["message"]
    await buyer.buy(box(6_666), **on(10))
    assert "box" not in await buyer.found(filters=dates)


async def test_a_goal_of_clicks_from_a_limited_product_cannot_be_dropped(seller, buyer):
    buy = await buyer.buy(box(100) | {"pricing_option_id": "cpc", "impressions": 4_000}, **on(10))
    dropped = {"package_id": buy["packages"][0]["package_id"], "impressions": 0}
    assert "a goal" in (await buyer.update(buy, packages=[dropped]))["adcp_error"]["message"]
    assert await left(seller, 10, 10) == [6_000]


async def test_orders_take_the_days_of_a_new_time_zone(seller, buyer):
    def hours(day, start, end):
        times = (f"{march(day)}T{hour:02}:00:00Z" for hour in (start, end))
        return dict(zip(("start_time", "end_time"), times, strict=True))

    await buyer.buy(SKIN, box(6_000), **hours(10, 1, 4))  # The evening of the 9th in New York.
    await editing.change_publisher(seller, {"timezone": "America/New_York"})
    bob = Buyer(seller, "bob")
    for package in SKIN, box(4_001):
        order = bob.order(package, **hours(10, 2, 3))
        assert await bob.refusal("create_media_buy", **order) == UNAVAILABLE
    with pytest.raises(ValueError, match="taken on 2030-03-09"):
        await calendar.block(seller, "skin", march(9), march(9))
    assert await left(seller, 9, 10) == [4_000, 10_000]
    await bob.buy(SKIN, **hours(10, 12, 15))
    assert await left(seller, 8, 11, "skin") == [True, False, False, True]
