"""What the pages for requests, orders, creatives and stock say, with no browser."""

import csv
import re
from datetime import date, datetime

import pytest

from adcp_http import HttpTransportOptions, create_app
from adcp_http.seller.delivery import recording
from adcp_http.seller.media_buys import orders
from adcp_http.seller.stock import calendar
from tests.console.conftest import quick_hashes  # noqa: F401
from tests.seller.buyer import DISPLAY, GUARANTEED, SANDBOX_ACCOUNT, Buyer, banner
from tests.seller.pages.selling import approve_creatives, asset, build, creative
from tests.support.clock import Clock
from tests.support.console import MARKUP, add_operators, assert_only_text, desk

MARCH = {"start_time": "2027-03-02T05:00:00Z", "end_time": "2027-03-12T05:00:00Z"}
SPORTS = {"product_id": "sports", "pricing_option_id": "cpm", "budget": 3000}
DAY = 86_400


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, datetime.fromisoformat("2027-03-01T14:00:00Z").timestamp())


@pytest.fixture
async def app(clock, quick_hashes):  # noqa: F811
    options = HttpTransportOptions(auth="none", sandbox=True, sandbox_callers=["tester"])
    app = create_app(build("memory://"), options)
    await add_operators(app.server.operators)
    yield app
    await app.close()


@pytest.fixture
def seller(app):
    return app.server


@pytest.fixture
async def at(app):
    async with desk(app) as at:
        yield at


def assert_says(page, *texts):
    assert [text for text in texts if text not in page.text] == [], page.text


async def test_a_request_is_in_plain_words_and_the_publishers_time(at, buyer):
    targeting = {
        "geo_countries": ["US"],
        "geo_regions_exclude": ["US-TX"],
        "language": ["es"],
        "device_type": ["ctv", "mobile"],
        "daypart_targets": [{"days": ["monday"], "start_hour": 6, "end_hour": 10}],
    }
    package = GUARANTEED | {"targeting_overlay": targeting, "creatives": [banner()]}
    task = await buyer.buy(package, invoice_recipient={"legal_name": "Acme Ltd"}, **MARCH)
    assert_says(await at.go(""), "New order for buyer.example, $7,000.00", "Creative from ann")
    assert_says(
        await at.go(f"/tasks/{task['task_id']}"),
        "Billed to Acme Ltd Payment terms Net 30",
        "Starts Mar 2, 2027 Ends Mar 11, 2027, end of day",
        "Mar 12, 2027, 12:00 AM",  # When it lapses.
        "Price $35.00 per 1,000",
        "Countries United States",
        "Not in regions Texas (US-TX)",
        "Languages Spanish",
        "Devices Connected TV, Mobile",
        "Hours Mon 06:00 to 10:00 local time",
        "banner Medium rectangle To review",
    )


async def test_a_change_is_approved_only_against_the_buy_that_was_shown(at, buyer, monkeypatch):
    seller = buyer.seller
    buy = await orders.approve(seller, (await buyer.buy(GUARANTEED, **MARCH))["task_id"])
    more = {"package_id": buy["packages"][0]["package_id"], "budget": 9000}
    task = await buyer.update(buy, packages=[more | {"targeting_overlay": {"language": ["fr"]}}])
    assert_says(
        await at.go(f"/tasks/{task['task_id']}"),
        "Value $7,000.00 $9,000.00",
        "Languages Home page takeover Not set French",
    )
    await at.press("Approve")
    approve = orders.approve

    async def just_too_late(*arguments, **named):
        await orders.pause(seller, buy["media_buy_id"], "Unpaid")
        return await approve(*arguments, **named)

    monkeypatch.setattr(orders, "approve", just_too_late)
    assert_says(await at.press("Yes, approve"), "has changed since it was shown")
    assert (await buyer.read(buy))["total_budget"] == 7000


async def test_a_tests_task_can_be_rejected_too(at, seller):
    tester = Buyer(seller, "tester", SANDBOX_ACCOUNT)
    forced = {"arm": "submitted", "task_id": "task_1"}
    await tester.control("force_create_media_buy_arm", **forced)
    await at.go(f"/tasks/{(await tester.buy(GUARANTEED, **MARCH))['task_id']}")
    await at.press("Reject", reason="No")
    assert_says(await at.press("Yes, reject"), "Rejected: New order")


async def test_orders_that_are_behind_are_marked_and_reach_home(at, buyer, clock):
    seller, buys = buyer.seller, {}
    for name in "Short", "Sound", "Silent":
        buys[name] = await buyer.running_buy(DISPLAY | {"impressions": 10_000}, name=name, **MARCH)
    await approve_creatives(seller)
    await buyer.buy(name="Late", **MARCH)
    clock.advance(3 * DAY)
    for name, impressions in ("Short", 500), ("Sound", 1000):
        for day in "2027-03-02", "2027-03-03":
            id = buys[name]["packages"][0]["package_id"]
            await recording.record_delivery(seller, id, day, {"impressions": impressions})
    await seller.jobs.run("find_orders_behind")
    await at.sign_in()

    marks = {"Short": "Under-delivering", "Silent": "Figures overdue", "Late": "Late to start"}
    assert_says(await at.go(""), *(f"{mark}{name}" for name, mark in marks.items()))
    assert "Sound" not in at.page.text + (await at.go("/orders?status=behind")).text
    assert_says(at.page, *marks)
    assert_says(await at.go("/orders"), "Sound buyer.example · ann Active Mar", *marks.values())
    assert_says(
        await at.go(f"/orders/{buys['Short']['media_buy_id']}"),
        "Impressions1,000 of 10,000",
        "Pace50%",
        "Mar 2 500 1,000 Mar 3 1,000 2,000",
    )


async def test_an_order_can_be_stopped_while_the_ad_server_is_down(at, buyer):
    class Down:
        async def delivery(self, buy, ctx):
            raise ConnectionError("secret")

    buy = await buyer.buy(**MARCH)
    buyer.seller.delivery.ad_server = Down()
    assert (await at.go("/orders")).status == 200
    assert_says(await at.go(f"/orders/{buy['media_buy_id']}"), "gave no figures")
    assert_says(await at.press("Pause", reason="Down"), "Paused by your team")


async def test_the_list_and_its_export_go_by_status_and_buyer(at, buyer, monkeypatch):
    monkeypatch.setattr("adcp_http.seller.pages.orders._ROWS", 2)
    ids = [(await buyer.buy(**MARCH))["media_buy_id"] for _ in range(4)]
    other = (await Buyer(buyer.seller, "bob").buy(**MARCH))["media_buy_id"]
    await orders.cancel(buyer.seller, canceled := ids.pop(), "No")

    async def listed(query):
        page, found = await at.go(f"/orders?{query}"), set()
        while True:
            found.update(re.findall(r"/orders/(mb_\w+)", " ".join(page.links)))
            if not (more := [link for link in page.links if "cursor=" in link]):
                return found
            page = await at.follow(more[0])

    assert await listed("buyer=ann") == set(ids)
    assert await listed("status=all") == {*ids, other, canceled}
    assert await listed("status=canceled") == await listed(f"id=+{canceled}") == {canceled}
    assert await listed("id=mb_none") == set()
    exported = (await at.go("/orders/export?buyer=bob")).response.content.decode("utf-8-sig")
    assert [row["media_buy_id"] for row in csv.DictReader(exported.splitlines())] == [other]
    for path in "/orders?status=x", "/orders/x", "/creatives/ann/x", "/stock/x":
        assert (await at.go(path)).status == 404


async def test_the_calendar_says_who_has_each_day(at, buyer):
    await orders.approve(buyer.seller, (await buyer.buy(SPORTS, name="Boots", **MARCH))["task_id"])
    await buyer.buy(SPORTS | {"budget": 500}, **MARCH | {"end_time": "2027-03-03T05:00:00Z"})
    await calendar.block(buyer.seller, "sports", date(2027, 3, 12), date(2027, 3, 12), note="Ours")
    assert_says(
        await at.go("/stock/sports"),
        "1Free 2On hold 350K left",
        "1150K left 12Blocked 13Free",
        "Blocked Ours Mar 12, 2027 All",
        "Boots ann",
        "On hold For ann, until you decide Mar 2, 2027 50,000",
    )
    for fields, problem in (
        ({"first_day": "3/20/2027"}, "is not a day"),
        ({"first_day": "2027-03-20", "impressions": "1e3"}, "a whole number"),
        ({"first_day": "2027-03-20", "impressions": "9" * 400}, "Block from 1 to"),
        ({"first_day": "2027-02-20", "impressions": ""}, "before today"),
    ):
        assert_says(await at.press("Block", **fields), problem)
    # What was sold that long ago is forgotten, and must not show as free.
    assert (await at.go("/stock?month=2026-11")).status == 404
    assert (await at.go("/stock?month=March")).status == 400


async def test_all_that_a_buyer_writes_stays_text(at, seller):
    buyer, script = Buyer(seller, MARKUP), "javascript:alert(1)"
    text = asset("text", content=MARKUP)
    image = asset("image", url=script, width=300, height=250, alt_text=MARKUP)
    # The schema says nothing of a slot whose name is not in lower case.
    odd = [asset(each) for each in ("html", "javascript", "vast", "display_tag", "image", MARKUP)]
    odd += [asset("javascript", content=5, url=[], width=MARKUP, duration_ms=MARKUP), {MARKUP: 1}]
    link = asset("url", url=script)
    assets = {"image": image, "click_url": link, MARKUP: odd}
    creatives = [
        banner(MARKUP, assets=assets, tags=[MARKUP]),
        creative("native", "native", title=text, advertiser_name=text, landing_page_url=link),
        creative("markup", "tag", markup=asset("html", content=MARKUP)),
        creative("address", "tag", tag_url=link),
    ]
    written = dict.fromkeys(("name", "po_number", "agency_estimate_number"), MARKUP) | MARCH
    written |= {"invoice_recipient": {"legal_name": MARKUP}, "context": {MARKUP: MARKUP}}
    of_package = {"agency_estimate_number": MARKUP, "context": {MARKUP: MARKUP}}
    canceled = await buyer.buy(DISPLAY | of_package | {"creatives": creatives}, **written)
    package = SPORTS | of_package | {"creatives": creatives[:1]}
    first, waiting = [(await buyer.buy(package, **written))["task_id"] for _ in range(2)]
    buy = await orders.approve(seller, first)
    change = await buyer.update(
        buy,
        name=MARKUP * 2,
        invoice_recipient={"legal_name": MARKUP * 2},
        new_packages=[SPORTS | of_package | {"budget": 100}],
    )
    await buyer.update(canceled, canceled=True, cancellation_reason=MARKUP)
    period = {"start": MARCH["start_time"], "end": MARCH["end_time"]}
    feedback = {"measurement_period": period, "performance_index": 1, "creative_id": MARKUP}
    await buyer.call("provide_performance_feedback", media_buy_id=buy["media_buy_id"], **feedback)

    start = ["", "/tasks", f"/tasks/{first}", "/orders?status=all", "/creatives", "/stock/sports"]
    links, seen = [at.base + path for path in start], {}
    while links:
        if (link := links.pop()) not in seen:
            seen[link] = page = await at.follow(link)
            assert page.status == 200, link
            links += filter(re.compile(r"/(tasks|orders|creatives|buyers)/[^/]").search, page.links)
    previews = [seen.pop(link) for link in list(seen) if "/preview" in link]
    assert {f"{at.base}/tasks/{id}" for id in (waiting, change["task_id"])} < seen.keys()
    for link, page in seen.items():
        assert_only_text(page)
        assert MARKUP in page.text or "/export" in link, link
    assert len(previews) == len(creatives)
    for page in previews:
        assert page.response.headers["content-security-policy"].startswith("sandbox allow-scripts;")
        for tag, attributes in page.tags:
            assert tag != "x-injected" and attributes.get("src", "https:").startswith("https:")
