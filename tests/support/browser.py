"""The console in Chromium, on two workers behind the shipped nginx.conf.

    @pytest.fixture(scope="module")
    async def site(tmp_path_factory):
        async with console_site(tmp_path_factory.mktemp("site"), "my.module:server") as site:
            yield site

    @pytest.mark.parametrize("width", WIDTHS)
    async def test_approving(site, width):
        await site.call("create_media_buy", buy_request())
        async with site.tab(width) as tab:
            await tab.go("/tasks")
            await tab.click("New order")

Every page that a tab loads must have the status that the test expects, no error in the browser's
console, no CSP violation, no serious finding from axe, and no need to scroll sideways. With
CONSOLE_SCREENSHOTS set to a folder, each is also saved there.
"""

import asyncio
import os
import re
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import async_playwright

from adcp_http.core.operators import Operators
from adcp_http.store import open_store
from tests.support.console import OPERATOR, PASSWORD, VIEWER, add_operators
from tests.support.operating import Served, ShippedNginx
from tests.support.programs import program
from tests.support.rpc import Rpc

SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 375, "height": 740}}
WIDTHS = list(SIZES)
TOKENS = {"acme": "acme-secret-token", "globex": "globex-secret-token"}
FLAGS = [
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]
__all__ = ["OPERATOR", "TOKENS", "VIEWER", "WIDTHS", "console_site"]


@asynccontextmanager
async def console_site(folder, server="adcp_http.seller:server", **variables):
    """`variables` are the workers' settings. The buyers are `TOKENS`."""
    settings = {
        "MCP_TRUST_PROXY": "loopback",
        "MCP_STORE_URL": f"sqlite:///{folder}/store.db",
        "MCP_AUTH_TOKENS": ",".join(f"{name}:{token}" for name, token in TOKENS.items()),
    } | variables
    workers = [Served(folder, server, **settings) for _ in range(2)]
    with ExitStack() as running:
        for worker in workers:
            running.enter_context(worker)
        nginx = running.enter_context(ShippedNginx(folder, *(each.port for each in workers)))
        store = open_store(settings["MCP_STORE_URL"])
        await add_operators(Operators(store))
        await store.close()
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(
                executable_path=program("chromium"), args=FLAGS
            )
            yield Site(browser, nginx, workers, settings["MCP_STORE_URL"])
            await browser.close()


class Site:
    def __init__(self, browser, nginx, workers, store_url):
        self.url, self.workers = nginx.url, workers
        self.store_url = store_url
        """For a server of the test's own, which then sees what the workers do."""
        self.checked, self.pictured = defaultdict(set), set()
        self._browser = browser

    async def call(self, tool, arguments, buyer="acme", token=None):
        """A buyer's call, over HTTP."""
        async with Rpc(self.url, token=token or TOKENS[buyer]) as rpc:
            return await rpc.call(tool, arguments)

    @asynccontextmanager
    async def tab(self, width="desktop", operator=OPERATOR, *, scripts=True):
        """A browser of its own, signed in unless `operator` is None."""
        context = await self._browser.new_context(
            viewport=SIZES[width], ignore_https_errors=True, java_script_enabled=scripts
        )
        context.set_default_timeout(60_000)
        try:
            if operator:
                form = {"name": operator, "password": PASSWORD}
                url = f"{self.url}/console/sign-in"
                assert (await context.request.post(url, form=form, max_redirects=0)).status == 303
            tab = Tab(self, await context.new_page(), width, scripts)
            yield tab
            assert tab.errors == []
        finally:
            await context.close()


class Tab:
    """`page` is Playwright's, for whatever else a test needs. `check` it after a navigation."""

    def __init__(self, site, page, width, scripts):
        self.page, self.width, self.errors = page, width, []
        self._site, self._scripts = site, scripts
        page.on("console", self._note)  # Chromium reports a CSP violation here.
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", self._refuse_dialog)

    async def go(self, path, status=200):
        """`path` is below /console."""
        await self.check(await self.page.goto(f"{self._site.url}/console{path}"), status)

    async def click(self, name, status=200, *, within=None):
        """Follows the first link, or presses the first button, whose name begins so.

        `within` is text of the row or card that holds it.
        """
        async with self.page.expect_navigation() as navigation:
            await self._control(name, within).click()
        await self.check(await navigation.value, status)

    async def menu(self, name):
        if self.width == "phone":
            await self.page.get_by_role("button", name="Menu").click()
        async with self.page.expect_navigation() as navigation:
            await self.page.locator("#menu").get_by_text(name, exact=True).click()
        await self.check(await navigation.value)

    async def fill(self, label, value):
        """Text, an option's text, a bool for a checkbox, or a Path for a file."""
        field = self.page.get_by_label(label, exact=True)
        if isinstance(value, bool):
            await field.set_checked(value)
        elif isinstance(value, Path):
            await field.set_input_files(value)
        elif await field.locator("option").count():
            await field.select_option(label=value)
        else:
            await field.fill(value)

    async def download(self, name, *, within=None):
        """The file's name and its bytes."""
        async with self.page.expect_download() as started:
            await self._control(name, within).click()
        file = await started.value
        return file.suggested_filename, Path(await file.path()).read_bytes()

    async def text(self, selector="main"):
        """What can be seen, with each run of white space as one space."""
        return " ".join(" ".join(await self.page.locator(selector).all_inner_texts()).split())

    async def check(self, response, status=200):
        assert response.status == status, await self.text("body")
        title = await self.text("h1")
        if self._scripts:
            section, parts = await self.page.evaluate(_PARTS)
            await self._screenshot(title, parts)
            # axe takes a second, so it is for pages with a part that is new to their section.
            if not (checked := self._site.checked[self.width, section]).issuperset(parts):
                checked.update(parts)
                found = (await Axe().run(self.page, options=_AXE)).response["violations"]
                assert [
                    (each["id"], [node["html"] for node in each["nodes"]])
                    for each in found
                    if each["impact"] in ("serious", "critical")
                ] == []
            assert await self.page.evaluate(_OVERFLOW) <= 0, f"{title} scrolls sideways"
        assert self.errors == []

    async def _screenshot(self, title, parts):
        folder, pictured = os.environ.get("CONSOLE_SCREENSHOTS"), self._site.pictured
        if folder and (look := (self.width, title, *parts)) not in pictured:
            pictured.add(look)
            name = re.sub(r"\W+", "-", f"{title.lower()}-{len(pictured)}")[-60:]
            await self.page.screenshot(path=f"{folder}/{self.width}-{name}.png", full_page=True)

    def _control(self, name, within):
        scope = self.page.locator("main")
        if within:
            scope = scope.locator("tr, li, .card").filter(has_text=within).last
        begins = re.compile(rf"^\s*{re.escape(name)}".replace("/", r"\/"))
        return scope.locator("a, button").filter(has_text=begins).first

    def _note(self, message):
        # A page's own status, such as a refusal's, is for `check` to judge.
        is_status = "responded with a status" in message.text
        if message.type == "error" and not (is_status and self._is_page(message.location["url"])):
            self.errors.append(message.text)

    def _is_page(self, url):
        return url.startswith(f"{self._site.url}/console") and "/static/" not in url

    def _refuse_dialog(self, dialog):
        self.errors.append(f"A script opened a dialog: {dialog.message}")
        return asyncio.ensure_future(dialog.dismiss())


_AXE = {"resultTypes": ["violations"], "iframes": False}
_OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
_PARTS = """[
    document.querySelector("#menu [aria-current]")?.textContent,
    [...new Set([...document.querySelectorAll("main *")].map((each) =>
        [each.parentNode.tagName, each.tagName, each.getAttribute("class"), each.name].join()
    ))],
]"""
