"""The invoice in Chromium, under the policy that it is served with."""

import pytest
from msgspec.structs import replace

from adcp_http.seller.invoices import exports
from tests.support.programs import program


@pytest.mark.slow
async def test_a_long_invoice_is_styled_accessible_and_prints_on_several_pages(publisher):
    from axe_playwright_python.async_playwright import Axe
    from playwright.async_api import async_playwright

    from tests.support.browser import FLAGS, SIZES

    _, id = await publisher.sell(name="x" * 200)
    await publisher.record(id, None, 100_000, final=True)
    [invoice] = await publisher.issue()
    reply = {
        "body": exports.as_page(replace(invoice, lines=invoice.lines * 30)),
        "content_type": "text/html",
        "headers": {"Content-Security-Policy": exports.content_security_policy()},
    }
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)
        page = await browser.new_page(viewport=SIZES["phone"])
        await page.route("**/*", lambda route: route.fulfill(**reply))
        await page.goto("http://localhost/invoice")
        assert await page.evaluate("getComputedStyle(document.body).margin") == "0px"
        assert await page.evaluate("document.documentElement.scrollWidth") <= 375
        assert (await Axe().run(page)).violations_count == 0
        assert (await page.pdf()).count(b"/Type /Page\n") > 1
        await browser.close()
