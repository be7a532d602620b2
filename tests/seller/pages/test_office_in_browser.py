"""A month's office work in Chromium: the desktop does acme's, and the phone globex's."""

import re
from pathlib import Path

import pytest

from tests.seller.billing.publisher import CATALOGUE, package
from tests.support.browser import VIEWER, WIDTHS, console_site
from tests.support.console import MARKUP
from tests.support.samples import buy_request

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.parametrize("width", WIDTHS)]

BUYERS = dict(zip(WIDTHS, ["acme", "globex"], strict=True))


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("office")
    (catalogue := folder / "catalogue.toml").write_text(CATALOGUE)
    async with console_site(folder, MCP_CATALOGUE=str(catalogue)) as site:
        yield site


async def upload(tab, text, status=200):
    (file := Path("upload.csv").absolute()).write_text(text)
    await tab.fill("CSV file", file)
    await tab.click("Show the changes", status)


async def test_terms_delivery_and_an_invoice(site, width):
    buyer = BUYERS[width]
    async with site.tab(width) as tab:
        await tab.go(f"/buyers/{buyer}")
        await tab.click("Terms and rates")
        await tab.fill("Credit limit in USD", "1e20")
        await tab.fill("Let its creatives run without review", True)
        await tab.click("Save terms", 422)
        await tab.fill("Credit limit in USD", "5000")
        await tab.click("Save terms")
        await tab.fill("Rate", "4")
        await tab.click("Agree the rate")
        order = buy_request(packages=[package()], name=MARKUP, po_number=MARKUP)
        id = (await site.call("create_media_buy", order, buyer))["packages"][0]["package_id"]
        await tab.click("Remove")
        assert "Credit left $4,000.00" in await tab.text()

        await tab.go(f"/delivery/{id.rpartition('.')[0]}")
        day = await tab.page.get_by_label("Day", exact=True).input_value()
        await tab.fill("Impressions", "900000000")
        await tab.click("Save figures", 422)
        await tab.fill("Impressions", "1000")
        await tab.click("Save figures")
        assert "That day costs $4.00" in await tab.text()

        await tab.menu("Delivery")
        report = f"Date,Line item,Served on {width}\n{day},{id},50000\n"
        await upload(tab, report, 422)
        await tab.fill("Impressions column", f"Served on {width}")
        await upload(tab, report)
        assert "$4.00 $200.00" in await tab.text()
        await tab.click("Yes, record them")
        await tab.fill("Up to and including", day)
        await tab.click("Make figures final")
        await tab.click("Yes, make them final")
        await tab.click("Make figures final", 422)

        await tab.go(f"/delivery/{id.rpartition('.')[0]}?day={day}")
        await tab.fill("Impressions", "25000")
        await tab.click("Save figures", 422)
        await tab.fill("Reason for a correction", "Invalid traffic")
        await tab.click("Save figures")
        await tab.click("Yes, save them")

        await tab.go(drafts := f"/invoices/drafts?month={day[:7]}&buyer={buyer}")
        assert "It cannot be issued yet" in await tab.text()
        await tab.click("The buyer")
        await tab.fill("Billing address", "2 Agency Road")
        await tab.click("Save terms")
        await tab.go(drafts)
        await tab.click("Issue")
        await tab.click("Yes, issue")
        [number] = re.findall(r"INV-\d+", await tab.text("h1"))
        assert "Owed $108.88" in await tab.text()
        name, content = await tab.download("Export")
        assert name == f"{number}.csv" and b",25000,impressions,100.00" in content
        await tab.click("Mark as paid")
        assert "Owed $0.00" in await tab.text()
        await tab.click("Mark as unpaid")
        await tab.fill("Reason", "A late start")
        await tab.fill("Amount before tax", "101")
        await tab.click("Issue a credit note", 422)
        await tab.fill("Amount before tax", "40")
        await tab.click("Issue a credit note")
        await tab.click("Yes, issue the credit note")
        await tab.click(number)
        assert "Owed $65.33" in await tab.text()
        await tab.click("Page to print")
        assert f"Purchase order {MARKUP}" in await tab.text()
        await tab.go("/invoices")
        assert number.encode() in (await tab.download("Export"))[1]

    async with site.tab(width, VIEWER, scripts=False) as tab:
        for path in "/rate-card", "/delivery", f"/invoices/{number}", f"/buyers/{buyer}/terms":
            await tab.go(path)
            assert await tab.page.locator("main form[method=post]").count() == 0
        await tab.go("/settings")
        assert "1 Press Street" in await tab.text()


async def test_settings_formats_and_the_rate_card(site, width):
    async with site.tab(width) as tab:
        await tab.go("/settings")
        await tab.fill("Dates and numbers", "American")
        await tab.click("Save details", 422)
        await tab.fill("Dates and numbers", "en_US")
        await tab.fill("Time zone", zone := {"desktop": "Europe/Paris", "phone": "UTC"}[width])
        await tab.click("Save details")
        await tab.click("Yes, save")
        assert await tab.page.get_by_label("Time zone").input_value() == zone

        await tab.click("Creative formats")
        for label, value in {"Name": "Half page", "ID": "half", "Width in pixels": "300"}.items():
            await tab.fill(label, value)
        await tab.click("Save format", 422)
        await tab.fill("Height in pixels", "500")
        await tab.click("Save format")
        await tab.click("Edit", within="Half page")
        await tab.fill("Height in pixels", "600")
        await tab.click("Save format")
        await tab.click("Yes, replace it")
        assert "300 \N{MULTIPLICATION SIGN} 600" in await tab.text()

        await tab.menu("Rate card")
        before = (await tab.download("Download"))[1].decode()
        assert b"Product ID" in (await tab.download("Download the sample"))[1]
        added = "id,name,description,channels,formats,price\nnew,Sport,Banners,display,{},12\n"
        await upload(tab, added.format("whole"), 422)
        await tab.fill("Keep products that are not in the file", True)
        await upload(tab, added.format("half"))
        await tab.click("Yes, make these changes")
        assert "2 products on sale" in await tab.text()

        await tab.go("/settings/formats")
        await tab.click("Remove", 422, within="Half page")
        await tab.go("/rate-card")
        await upload(tab, before)
        assert "does not have them Sport" in await tab.text()
        await tab.click("Yes, make these changes")
        await tab.go("/settings/formats")
        await tab.click("Remove", within="Half page")
        await tab.click("Yes, remove it")
        assert "Half page" not in await tab.text()
