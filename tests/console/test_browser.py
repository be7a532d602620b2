"""Each page's actions and refusals, in Chromium, on two workers behind nginx."""

import asyncio
import json
import re
import uuid

import pytest

from tests.console import agent
from tests.console.agent import REFUSING
from tests.support.browser import VIEWER, WIDTHS, console_site
from tests.support.console import MARKUP, OPERATOR, PASSWORD
from tests.support.receiver import Receiver
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_reply, buy_request, products_request
from tests.support.stores import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
both_widths = pytest.mark.parametrize("width", WIDTHS)


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    settings = {"MCP_OUTBOUND_LOOPBACK_ONLY": "true", "MCP_CORS_ORIGIN": "*"}
    async with console_site(folder, "tests.console.agent:server", **settings) as site:
        site.folder, site.server = folder, agent.build(site.store_url)
        yield site
        await site.server.close()


async def order(site, brand="north.example", **changes):
    request = buy_request(brand={"domain": brand}, po_number=uuid.uuid4().hex, **changes)
    return (await site.call("create_media_buy", request))["task_id"], request["po_number"]


async def bookings(site, po_number):
    return [each async for each in site.server.shared.each("booked")].count(po_number)


async def status_with(site, token):
    async with Rpc(site.url, token=token) as rpc:
        return (await rpc.post(tool_call("get_products", products_request()))).status_code


@both_widths
async def test_signing_in_leads_to_the_page_that_was_asked_for_and_out_again(site, width):
    async with site.tab(width, None) as tab:
        await tab.go("/tasks?status=rejected")
        await tab.fill("Name", OPERATOR)
        await tab.fill("Password", "not the password")
        await tab.click("Sign in", 403)
        assert "do not match" in await tab.text()
        await tab.fill("Password", PASSWORD)
        await tab.click("Sign in")
        assert tab.page.url == f"{site.url}/console/tasks?status=rejected"
        [cookie] = await tab.page.context.cookies()
        flags = cookie["httpOnly"], cookie["secure"], cookie["sameSite"], cookie["path"]
        assert flags == (True, True, "Lax", "/console")

        for name in await tab.page.locator("#menu a").all_text_contents():
            await tab.menu(name)
            assert await tab.text("h1") == name
        await tab.go("/nowhere", 404)
        if width == "phone":
            await tab.page.get_by_role("button", name="Menu").click()
        async with tab.page.expect_navigation():
            await tab.page.get_by_role("button", name="Sign out").click()
        await tab.page.context.add_cookies([cookie])
        await tab.go("/tasks")
        assert await tab.text("h1") == "Sign in"


@both_widths
async def test_changing_a_password(site, width):
    await site.server.operators.add(width, PASSWORD)
    async with site.tab(width, width) as tab:
        await tab.go("/password")
        for old, status in ("not the password", 422), (PASSWORD, 200):
            await tab.fill("Current password", old)
            await tab.fill("New password", "a much longer one")
            await tab.fill("New password, again", "a much longer one")
            await tab.click("Change password", status)
        await tab.fill("Name", width)
        await tab.fill("Password", "a much longer one")
        await tab.click("Sign in")
        assert "Your password has been changed" in await tab.text()


@both_widths
async def test_approving_and_rejecting(site, width):
    _, approved = await order(site, f"yes-{width}.example")
    rejected, _ = await order(site, f"no-{width}.example", ext={"refuse": "May is sold out"})
    async with site.tab(width) as tab:
        await tab.go("")
        await tab.click("To approve", within=f"yes-{width}")
        assert "Budget 1,000" in await tab.text()
        await tab.click("Approve")
        await tab.click("No, go back")
        assert await bookings(site, approved) == 0
        await tab.click("Approve")
        await tab.click("Yes, approve")
        assert f"Approved: New order for yes-{width}.example" in await tab.text()
        assert await bookings(site, approved) == 1

        await tab.click(f"New order for no-{width}")
        await tab.click("Approve")
        await tab.click("Yes, approve", 422)
        assert await tab.text("[role=alert]") == "May is sold out"
        await tab.fill("Reason for rejecting", "Try June")
        await tab.click("Reject")
        await tab.click("Yes, reject")
        await tab.click("Rejected")
        await tab.click(f"New order for no-{width}")
        assert f"{OPERATOR} · Reject: Try June" in await tab.text()
    result = (await site.server.tasks.get(rejected)).result
    assert result["adcp_error"]["message"] == "Try June"


async def test_a_double_click_with_scripts_off_and_a_second_operator_book_once(site):
    task, po_number = await order(site)
    async with site.tab(scripts=False) as first, site.tab() as second:
        for tab in first, second:
            await tab.go(f"/tasks/{task}")
            await tab.click("Approve")
        await first.page.get_by_role("button", name="Yes, approve").dblclick()
        await first.page.get_by_role("status").wait_for()
        assert "Approved" in await first.text("[role=status]")
        await second.click("Yes, approve", 422)
        assert "already been completed" in await second.text("[role=alert]")
    assert await bookings(site, po_number) == 1


@both_widths
async def test_a_buyers_life(site, width):
    name = f"initech-{width}"
    async with site.tab(width) as tab:
        await tab.go("/buyers")
        await tab.fill("Name", name)
        await tab.fill("Limit on calls", "lots")
        await tab.click("Add buyer", 422)
        assert "Bad limit 'lots'" in await tab.text("[role=alert]")
        await tab.fill("Limit on calls", "600/minute")
        await tab.click("Add buyer")
        assert f"MCP: {site.url}/mcp" in await tab.text()
        token = re.search(r"Bearer (\S+)", await tab.text())[1]
        assert await status_with(site, token) == 200

        await tab.click("I have copied it")
        assert token not in await tab.page.content() and "£25,000.00" in await tab.text()
        await tab.fill("Scopes", "buy")
        await tab.click("Save access")
        changed = await site.server.buyers.get(name)
        assert (changed.scopes, changed.limit) == (("buy",), "600/minute")
        await tab.click("Suspend")
        assert (await site.server.buyers.get(name)).status == "suspended"
        await tab.click("Resume")

        await tab.fill("The old one stops working", "At once")
        await tab.click("Make a new token")
        await tab.click("Yes, make a new token")
        new_token = re.search(r"Bearer (\S+)", await tab.text())[1]
        assert new_token != token
        await tab.click("I have copied it")
        filename, exported = await tab.download("Export data")
        assert (filename, json.loads(exported)["name"]) == (f"{name}.json", name)

        await site.server.buyers.change(name, limit=None)
        await tab.click("Revoke", 422)
        assert "has changed since" in await tab.text("[role=alert]")
        await tab.click("Revoke")
        await tab.click("Yes, revoke")
        await tab.click("Erase")
        await tab.click("Yes, erase")
        assert f"{name} is erased" in await tab.text("[role=status]")
        assert await status_with(site, new_token) == 401
        await tab.click("All activity")
        assert "Buyers: rotate" in await tab.text()


@both_widths
async def test_settling_unknown_outcomes_and_finding_their_calls(site, width):
    requests = [buy_request(ext={"crash": True}) for _ in range(2)]
    for request in requests:
        await site.call("create_media_buy", request, "globex")
    async with site.tab(width) as tab:
        await tab.go("")
        await tab.click("Unknown outcome")
        await tab.fill("Reply", '{"media_buy_id": 7}')
        await tab.click("Accept")
        await tab.click("Yes, it did", 422)
        assert "not valid" in await tab.text("[role=alert]")
        assert await tab.page.get_by_label("Reply").input_value() == '{"media_buy_id": 7}'
        await tab.fill("Reply", json.dumps(buy_reply(media_buy_id="mb_found")))
        await tab.click("Accept")
        await tab.click("Yes, it did")
        await tab.click("Create media buy")
        await tab.click("Release")
        await tab.click("Yes, it had no effect")
        assert "Every outcome is known" in await tab.text()
        retried = await site.call("create_media_buy", requests[0], "globex")
        assert retried["media_buy_id"] == "mb_found"

        await tab.menu("Calls")
        await tab.fill("Buyer", "globex")
        await tab.fill("Outcome", "Failed")
        await tab.click("Search")
        rows = await tab.page.locator("tbody tr").all_inner_texts()
        assert len(rows) >= 2 and all("globex" in row and "Replayed" not in row for row in rows)
        await tab.fill("Buyer", "nobody")
        await tab.click("Search")
        assert "No calls found" in await tab.text()


@both_widths
async def test_retrying_webhooks_and_running_a_job(site, width):
    (down := site.folder / "ad-server-is-down").touch()
    with Receiver(REFUSING, REFUSING) as receiver:
        config = {"url": receiver.url, "operation_id": "op"}
        for _ in range(2):
            task, _ = await order(site, push_notification_config=config)
            await site.server.tasks.approve(task)

        async def both_are_given_up():
            return len(await site.server.webhooks.dead_letters()) == 2

        await until(both_are_given_up)
        async with site.tab(width) as tab, site.tab(width) as stale:
            await tab.go("/jobs")
            await tab.click("Run now", 422)
            assert "ConnectionError" in await tab.text() and "secret" not in await tab.text()
            await tab.menu("Home")
            assert "“Sync ad server” is failing" in await tab.text()
            await tab.click("Not delivered")
            await stale.go("/webhooks")
            await tab.click("Retry", within=receiver.origin)
            await tab.click("Retry")
            assert len(await asyncio.to_thread(receiver.wait, 2)) == 2
            await stale.click("Retry these 2", 422)
            assert "already been sent again" in await stale.text("[role=alert]")
            down.unlink()
            await tab.menu("Jobs")
            await tab.click("Run now")
            assert "Working" in await tab.text()


@both_widths
async def test_an_agents_own_upload_is_shown_first_and_may_be_large(site, width, tmp_path):
    (file := tmp_path / "notes.txt").write_text(f"From the {width}\n{'long ' * 20_000}\n")
    async with site.tab(width) as tab:
        await tab.go("/notes")
        await tab.click("Import", 422)
        assert await tab.text("[role=alert]") == "Choose a file first"
        await tab.fill("File", file)
        await tab.click("Import")
        assert "2 new" in await tab.text()
        await tab.click("Yes, add them")
        filename, content = await tab.download("Export")
        assert filename.startswith("nötes") and content.endswith(file.read_bytes())
    async for id, _ in site.server.shared.items("notes"):
        await site.server.shared.delete("notes", id)


async def test_a_preview_loads_when_asked_and_cannot_reach_the_console(site):
    creative = """<img src="https://cdn.example/ad.svg"><p id="seen"></p><script>
        const tries = [() => parent.document.title, () => document.cookie];
        const seen = tries.map((each) => { try { return each(); } catch { return "blocked"; } });
        document.getElementById("seen").textContent = seen;
    </script>"""
    await site.server.shared.put("notes", "ad", {"id": "ad", "text": creative})
    fetched = []

    async def serve_image(route):
        fetched.append(route.request.headers.get("referer"))
        body = '<svg xmlns="http://www.w3.org/2000/svg"/>'
        await route.fulfill(body=body, content_type="image/svg+xml")

    async with site.tab() as tab:
        await tab.page.context.route("https://cdn.example/*", serve_image)
        await tab.go("/notes/ad")
        assert fetched == []
        await tab.page.get_by_role("link", name="Load the preview").click()
        await tab.page.frame_locator("iframe").get_by_text("blocked,blocked").wait_for()
        await tab.page.frames[1].wait_for_load_state()
        assert fetched == [None]
        # Opened by itself, it is still in its sandbox.
        await tab.page.goto(f"{site.url}/console/notes/ad/preview")
        assert await tab.page.evaluate("origin") == "null"


@both_widths
async def test_a_viewer_sees_a_buyers_markup_as_text_and_no_buttons(site, width):
    request = buy_request(po_number=MARKUP, ext={MARKUP: [MARKUP, "x" * 300]})
    task = (await site.call("create_media_buy", request))["task_id"]
    async with site.tab(width, VIEWER) as tab:
        await tab.go(f"/tasks/{task}")
        assert MARKUP in await tab.text()
        assert await tab.page.locator("main :is(form, img, x-injected)").count() == 0
