"""`flat_rate` and `time` prices, for a publisher in New York."""

from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.catalogue import editing
from adcp_http.seller.media_buys import directory, fees, orders
from tests.seller.buyer import Buyer, banner
from tests.seller.test_changes import change, refusal
from tests.support.clock import Clock

SPONSORSHIP = """
[[products]]
product_id = "sponsor"
name = "Sponsorship"
description = "A logo on every page"
channels = ["display"]
formats = ["display_300x250"]
delivery_type = "guaranteed"
pricing_options = [
  { pricing_option_id = "flat", pricing_model = "flat_rate", fixed_price = 100 },
  { pricing_option_id = "hour", pricing_model = "time", time_unit = "hour", fixed_price = 1 },
  { pricing_option_id = "week", pricing_model = "time", time_unit = "week", fixed_price = 50 },
  { pricing_option_id = "month", pricing_model = "time", time_unit = "month", fixed_price = 200 },
  { pricing_option_id = "day", pricing_model = "time", time_unit = "day", fixed_price = 10, max_duration = 9 },
]
"""  # noqa: E501
DAY = 86_400


def midnight(day, month=3):
    """Summer time begins on 9 March 2031."""
    return f"2031-{month:02}-{day:02}T00:00:00-0{5 if (month, day) <= (3, 9) else 4}:00"


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, stopped_at=datetime(2031, 2, 28, 17, tzinfo=UTC).timestamp())


@pytest.fixture
async def seller(clock):
    lines = [
        each for each in EXAMPLE_CATALOGUE.read_text().splitlines() if "timezone =" not in each
    ]
    text = "\n".join(lines).replace("[publisher]", '[publisher]\ntimezone = "America/New_York"', 1)
    Path("fees.toml").write_text(text + SPONSORSHIP)
    seller = Seller(SellerOptions(catalogue="fees.toml", trusted_buyers=["*"]), store="memory://")
    yield seller
    await seller.close()


def package(price, budget=1000):
    return {"product_id": "sponsor", "pricing_option_id": price, "budget": budget}


async def book(seller, price, end):
    task = await Buyer(seller).running_buy(package(price), start_time=midnight(1), end_time=end)
    return await orders.approve(seller, task["task_id"])


async def earned(seller, bought):
    _, buy = await directory.owned(seller, bought["media_buy_id"])
    return {day.day: share for day, share in fees.earned_by_day(buy, buy.packages[0]).items()}


@pytest.mark.parametrize(
    ("price", "end", "fee"),
    [
        ("flat", midnight(20), 100),
        ("day", midnight(2), 10),
        ("day", "2031-03-02T00:00:01-05:00", 20),
        ("day", midnight(10), 90),
        ("hour", midnight(10), 9 * 24 - 1),
        ("week", midnight(8), 50),
        ("week", midnight(9), 100),
        ("month", midnight(1, month=4), 200),
        ("month", midnight(2, month=4), 400),
    ],
)
async def test_the_budget_must_cover_the_fee(seller, buyer, price, end, fee):
    flight = {"start_time": midnight(1), "end_time": end}
    short = await buyer.send(
        "create_media_buy", **buyer.order(package(price, fee - 0.01), **flight)
    )
    assert short["adcp_error"]["details"] == {"minimum_budget": fee, "currency": "USD"}
    await buyer.buy(package(price, fee), **flight)
    [shown] = await orders.pending(seller)
    assert shown["packages"][0]["fee"] == fee


async def test_what_a_fee_does_not_allow_is_refused(seller, buyer):
    buy = await book(seller, "day", midnight(4))
    for request, expected in [
        ({"end_time": midnight(11)}, ("INVALID_REQUEST", "end_time")),
        ({"end_time": "9999-12-31T23:59:59Z"}, ("INVALID_REQUEST", "end_time")),
        (change(buy, budget=29), ("BUDGET_TOO_LOW", "packages")),
        ({"daily_budget_cap": 5}, ("UNSUPPORTED_FEATURE", "daily_budget_cap")),
    ]:
        assert refusal(await buyer.update(buy, **request)) == expected


async def test_a_fee_is_earned_day_by_day_and_adds_up(seller, clock):
    buy = await book(seller, "flat", midnight(4))
    assert await earned(seller, buy) == {}
    clock.advance(DAY)
    assert await earned(seller, buy) == {1: Decimal("33.33")}
    clock.advance(9 * DAY)
    assert list(map(str, (await earned(seller, buy)).values())) == ["33.33", "33.34", "33.33"]


async def test_days_that_were_paused_or_canceled_cost_nothing(seller, buyer, clock):
    buy = await book(seller, "day", midnight(10))
    clock.advance(DAY)
    await orders.pause(seller, buy["media_buy_id"], "The site is down")
    clock.advance(3 * DAY)
    await orders.resume(seller, buy["media_buy_id"])
    clock.advance(DAY)
    await buyer.update(buy, canceled=True)
    clock.advance(9 * DAY)
    assert await earned(seller, buy) == {1: 10, 4: 10, 5: 10}


@pytest.mark.parametrize(
    ("price", "expected"), [("flat", [25, 25, 10, 10, 10, 10, 10]), ("day", [10] * 7)]
)
async def test_new_dates_leave_past_days_as_they_were(seller, buyer, clock, price, expected):
    buy = await book(seller, price, midnight(5))
    clock.advance(3 * DAY)
    task = await buyer.update(buy, end_time=midnight(8))
    await orders.approve(seller, task["task_id"])
    clock.advance(9 * DAY)
    assert list((await earned(seller, buy)).values()) == expected


@pytest.mark.parametrize("end", [4, 9])
@pytest.mark.parametrize("at_once", [False, True])
async def test_new_dates_leave_a_canceled_package_what_it_earned(
    seller, buyer, clock, end, at_once
):
    both = [package(price) | {"creatives": [banner()]} for price in ("flat", "day")]
    task = await buyer.buy(*both, start_time=midnight(1), end_time=midnight(5))
    buy = await orders.approve(seller, task["task_id"])
    clock.advance(2 * DAY)
    cancel = {"packages": [{"package_id": buy["packages"][0]["package_id"], "canceled": True}]}
    if not at_once:
        await buyer.update(buy, **cancel)
    task = await buyer.update(buy, end_time=midnight(end), **cancel if at_once else {})
    await orders.approve(seller, task["task_id"])
    assert await earned(seller, buy) == {1: 25, 2: 25}


async def test_a_fee_cannot_be_spread_over_days_gone_by(seller, buyer, clock):
    buy = await book(seller, "day", midnight(9))
    clock.advance(6 * DAY)
    added = package("flat") | {"creatives": [banner()]}
    reply = await buyer.update(buy, new_packages=[added | {"start_time": midnight(1)}])
    assert reply["adcp_error"]["field"] == "new_packages[0].start_time"

    task = await buyer.update(buy, new_packages=[added | {"start_time": midnight(8)}])
    [booked] = (await orders.approve(seller, task["task_id"]))["affected_packages"]
    moved = {"package_id": booked["package_id"], "start_time": midnight(1)}
    reply = await buyer.update(buy, packages=[moved])
    assert reply["adcp_error"]["field"] == "packages[0].start_time"


async def test_a_waiting_order_keeps_its_fee_when_the_time_zone_changes(seller, buyer):
    task = await buyer.buy(package("day"), start_time=midnight(3), end_time=midnight(6))
    await editing.change_publisher(seller, {"timezone": "Europe/Paris"})
    shown = await orders.request(seller, task["task_id"])
    buy = await orders.approve(seller, task["task_id"])
    booked = await orders.order(seller, buy["media_buy_id"])
    assert [each["packages"][0]["fee"] for each in (shown, booked)] == [30, 30]
