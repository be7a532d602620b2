"""Each action on orders, creatives and stock, in Chromium, on two workers behind nginx."""

import asyncio
import io
import wave
from datetime import timedelta

import pytest
from playwright.async_api import expect

from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery import recording
from adcp_http.seller.media_buys import orders
from adcp_http.seller.stock import calendar
from tests.seller.buyer import DISPLAY, GUARANTEED, Buyer, banner, in_days
from tests.seller.pages.selling import CATALOGUE, approve_creatives, asset, build, creative
from tests.seller.proposals.negotiator import Negotiator
from tests.support.browser import VIEWER, WIDTHS, console_site
from tests.support.console import MARKUP

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
both_widths = pytest.mark.parametrize("width", WIDTHS)
CHANGED = "has changed since you opened the page"


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    async with console_site(tmp_path_factory.mktemp("site"), MCP_CATALOGUE=str(CATALOGUE)) as site:
        site.seller = build(site.store_url)
        yield site
        await site.seller.close()


@pytest.fixture
def buyer(site):
    return Buyer(site.seller, "acme")


async def press_twice(tab, button):
    """As a double click that reaches both workers."""
    form = tab.page.locator("form", has=tab.page.get_by_role("button", name=button, exact=True))
    action, fields = await form.evaluate("f => [f.action, Object.fromEntries(new FormData(f))]")
    sent = [tab.page.request.post(action, form=fields, max_redirects=0) for _ in range(2)]
    assert [each.status for each in await asyncio.gather(*sent)] == [303, 303]


@both_widths
async def test_deciding_an_order_and_its_changes(site, buyer, width):
    name = f"Spring {width} {MARKUP}"
    task = await buyer.buy(GUARANTEED, name=name, end_time=in_days(30))
    async with site.tab(width) as tab:
        await tab.go("")
        await tab.click("To approve", within=f"Spring {width}")
        await tab.click("Approve")
        await press_twice(tab, "Yes, approve")
        [buy] = [each for each in await orders.search(site.seller) if each.get("name") == name]
        await tab.go(f"/tasks/{task['task_id']}")
        await tab.click("See the order")
        assert await tab.text("h1") == name

        more = {"package_id": buy["packages"][0]["package_id"], "budget": 9000}
        await buyer.update(buy, packages=[more], end_time=in_days(40))
        await tab.go(f"/orders/{buy['media_buy_id']}")
        await tab.click("waits for your decision")
        assert "$7,000.00" in await tab.text("del") and "$9,000.00" in await tab.text("ins")
        await buyer.update(buy, paused=True)
        await tab.click("Approve", 422)
        assert CHANGED in await tab.text()
        await tab.click("Approve")
        await tab.click("Yes, approve")
        assert (await buyer.read(buy))["total_budget"] == 9000

        change = await buyer.update(buy, packages=[more | {"budget": 12_000}])
        await tab.go(f"/tasks/{change['task_id']}")
        await tab.fill("Reason for rejecting", "We are sold out")
        await tab.click("Reject")
        await tab.click("Yes, reject")
        ended = await site.seller.tasks.get(change["task_id"])
        assert ended.result["adcp_error"]["message"] == "We are sold out"


@both_widths
async def test_pausing_resuming_canceling_and_exporting(site, buyer, width):
    package = DISPLAY | {"creatives": [banner(f"running-{width}")]}
    buy = await buyer.buy(package, name=f"Autumn {width}", end_time=in_days(30))
    id, package_id = buy["media_buy_id"], buy["packages"][0]["package_id"]
    await approve_creatives(site.seller)
    await recording.record_delivery(site.seller, package_id, None, {"impressions": 2000})
    async with site.tab(width) as tab:
        await tab.go("/orders")
        await tab.fill("Buyer", "acme")
        await tab.click("Search")
        assert id.encode() in (await tab.download("Export CSV"))[1]
        await tab.click(f"Autumn {width}")
        assert await tab.page.locator(".chart rect").count() == 1
        await tab.fill("Reason for pausing", " ")
        await tab.click("Pause", 422)
        await tab.fill("Reason for pausing", "The link is dead")
        await press_twice(tab, "Pause")
        paused = await buyer.read(buy, include_history=9)
        assert [each["action"] for each in paused["history"]].count("paused") == 1

        await tab.fill("Reason for canceling", "Unpaid")
        await tab.click("Cancel the order", 422)
        assert CHANGED in await tab.text() and "The link is dead" in await tab.text()
        await tab.click("Resume")
        assert (await buyer.read(buy))["status"] == "active"

        await tab.fill("Reason for canceling", "Unpaid")
        await tab.click("Cancel the order")
        await buyer.update(buy, name="Renamed while the question was open")
        await tab.click("Yes, cancel it", 422)
        assert (await buyer.read(buy))["status"] == "active"
        await tab.click("Cancel the order")
        await tab.click("Yes, cancel it")
        assert (await buyer.read(buy))["cancellation"]["reason"] == "Unpaid"
        assert await tab.page.locator("main form").count() == 0


@both_widths
async def test_a_verdict_is_on_the_creative_that_was_shown(site, buyer, width):
    async def sync(words):
        made = creative(f"ad/{width}", "tag", markup=asset("html", content=words))
        await buyer.call("sync_creatives", creatives=[made])

    async def status():
        found = await buyer.call("list_creatives", filters={"creative_ids": [f"ad/{width}"]})
        return found["creatives"][0]["status"]

    await sync("Harmless")
    async with site.tab(width) as tab:
        await tab.go("/creatives")
        await tab.click(f"ad/{width}")
        await sync("Swapped")
        await tab.page.get_by_text("Load the preview").click()
        frame = tab.page.frame_locator("iframe")
        await frame.get_by_text("The buyer has changed this creative").wait_for()
        await tab.click("Approve", 422)
        assert await status() == "pending_review"

        page = tab.page.url.removeprefix(f"{site.url}/console").partition("/verdict")[0]
        await tab.click("Approve")
        assert await status() == "approved"
        await tab.go(page)
        await tab.fill("Reason for rejecting", "It flashes")
        await tab.click("Reject")
        await tab.click("Yes, reject")
        assert await status() == "rejected"

        await sync("Calmer")
        await tab.go(page)
        [waits] = await verdicts.waiting(site.seller)
        await verdicts.decide(site.seller, waits["review_id"], "rejected", "A colleague's")
        await tab.click("Approve", 422)
        assert await status() == "rejected"


ADS = "https://ads.example"
WRITES = "document.write('<p>Written</p>')"
PRYING = """<script>
const reach = (get) => { try { return get() && "open" } catch { return "shut" } };
const all = [() => top.document, () => parent.name, () => [document.cookie], () => localStorage];
document.write(`<p>${all.map(reach)}</p>`);
</script>"""
PLAYS = f'<VAST><MediaFile type="audio/wav"><![CDATA[ {ADS}/a.wav ]]></MediaFile></VAST>'
WRAPS = f"<VAST><Impression>{ADS}/count</Impression><VASTAdTagURI>{ADS}/a.xml</VASTAdTagURI></VAST>"
IMAGE = asset("image", url=f"{ADS}/a.svg", width=300, height=250)
FILM = {"url": f"{ADS}/a.wav", "duration_ms": 30_000}
WORDS, LINK = asset("text", content=MARKUP), asset("url", url=f"{ADS}/landing")
LOADED = "e => e.naturalWidth || e.duration || new Promise(r => e.onload = e.onloadedmetadata = r)"
# For each: its format, its assets, and the element or the framed words that the preview must have.
KINDS = {
    "image": ("display_300x250", {"image": IMAGE, "click_url": LINK}, "img"),
    "video": ("video", {"video": asset("video", width=16, height=9, **FILM)}, "video"),
    "audio": ("audio", {"audio": asset("audio", **FILM)}, "audio"),
    "vast": ("vast", {"vast_tag": asset("vast", delivery_type="inline", content=WRAPS)}, "video"),
    "zip": ("html5", {"html5_bundle": asset("zip", url=f"{ADS}/z"), "backup_image": IMAGE}, "img"),
    "native": (
        "native",
        {"title": WORDS, "advertiser_name": WORDS, "landing_page_url": LINK, "main_image": IMAGE},
        "img",
    ),
    "markup": ("tag", {"markup": asset("html", content=PRYING)}, "shut,shut,shut,shut"),
    "script": ("tag", {"script": asset("javascript", content=WRITES)}, "Written"),
    "address": ("tag", {"tag_url": asset("url", url=f"{ADS}/a.js")}, "Written"),
}


def silence():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    return file.getvalue()


async def test_each_kind_of_creative_is_fetched_only_for_its_preview(site, buyer):
    files, fetched = {
        "a.svg": ("image/svg+xml", '<svg xmlns="http://www.w3.org/2000/svg" width="9"/>'),
        "a.wav": ("audio/wav", silence()),
        "a.xml": ("text/xml", PLAYS),
        "a.js": ("text/javascript", WRITES),
    }, []  # fmt: skip

    async def answer(route):
        fetched.append(name := route.request.url.rpartition("/")[2])
        type, body = files.get(name, ("text/plain", ""))
        headers = {"content-type": type, "access-control-allow-origin": "*"}
        await route.fulfill(body=body, headers=headers)

    made = [creative(f"{id}!", format, **assets) for id, (format, assets, _) in KINDS.items()]
    await buyer.call("sync_creatives", creatives=made)
    async with site.tab(operator=VIEWER) as tab:
        await tab.page.context.route(f"{ADS}/**", answer)
        for id, (_, _, wanted) in KINDS.items():
            await tab.go("/creatives")
            fetched.clear()
            await tab.click(f"{id}!")
            assert fetched == [] and await tab.page.locator("main form").count() == 0
            await tab.page.get_by_text("Load the preview").click()
            frame = tab.page.frame_locator("iframe")
            if wanted in ("img", "video", "audio"):
                await frame.locator(wanted).evaluate(LOADED)
            else:
                words = frame.frame_locator("[srcdoc]").locator("p")
                await expect(words).to_have_text(wanted, timeout=60_000)
            assert files.keys() >= set(fetched)
    await approve_creatives(site.seller)


@both_widths
async def test_blocking_and_unblocking(site, width):
    day = site.seller.catalogue.latest.today + timedelta(40)

    async def left():
        [stock] = await calendar.calendar(site.seller, day, day)
        return stock.days[0].impressions_left

    async with site.tab(width) as tab:
        await tab.go("/stock")
        await tab.click("Later")
        await tab.click("Sports section")
        await tab.fill("First day", str(day))
        await tab.fill("Impressions a day", "30000")
        await press_twice(tab, "Block")
        assert await left() == 50_000

        await tab.go("/stock/sports")
        colleagues = await calendar.block(site.seller, "sports", day, day, daily_impressions=1000)
        for problem in CHANGED, "49,000 are left":
            await tab.fill("First day", str(day))
            await tab.click("Block", 422)
            assert problem in await tab.text()
        await tab.fill("Impressions a day", "9000")
        await tab.click("Block")
        assert "40K left" in await tab.text()

        await tab.click("Unblock", within="1,000")
        await calendar.unblock(site.seller, "sports", colleagues)
        await tab.click("Yes, unblock", 422)
        for _ in range(2):
            await tab.click("Unblock")
            await tab.click("Yes, unblock")
        assert await left() == 80_000


async def test_approving_withdrawing_and_deciding_proposals(site):
    buyer, brief = Negotiator(site.seller, "acme"), f"$7,000 {MARKUP}"
    first, second = [await buyer.held(brief, "homepage_takeover", dates=None) for _ in range(2)]
    async with site.tab("phone") as tab:
        await tab.go("/proposals")
        await tab.go(f"/proposals/{first['proposal_id']}")
        assert " ".join(brief.split()) in await tab.text()
        await tab.click("Approve in advance")
        await tab.click("Yes, approve it")
        await tab.fill("Reason for withdrawing", "Sold by hand")
        await tab.click("Withdraw")
        await tab.click("Yes, withdraw it")
        assert "Sold by hand" in (await buyer.accept(first))["adcp_error"]["message"]

        await buyer.accept(second)
        await tab.go(f"/proposals/{second['proposal_id']}")
        await tab.click("Decide")
        assert "$7,000.00" in await tab.text()
        await tab.click("Approve")
        await tab.click("Yes, approve")
        await tab.go(f"/proposals/{second['proposal_id']}")
        await tab.click("See the order")
        assert await tab.text("h1") == "Home page takeover"
