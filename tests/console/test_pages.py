"""What the pages show."""

import asyncio
import json
import re

import pytest

from adcp_http import AdcpError, AuthInfo, acting_as
from adcp_http.console import Formats
from adcp_http.console.pages import history
from tests.console.agent import REFUSING
from tests.support.console import MARKUP, assert_only_text, desk
from tests.support.receiver import Receiver
from tests.support.samples import buy_reply, buy_request
from tests.support.stores import until


async def test_markup_in_all_that_a_buyer_controls_is_text_on_every_page(make_app):
    app = await make_app(outbound_loopback_only=True)
    server, caller = app.server, AuthInfo(f"oauth:{MARKUP}", all_scopes=True)

    async def send(**ext):
        package = {"product_id": MARKUP, "pricing_option_id": MARKUP, "budget": 1}
        request = buy_request(
            po_number=MARKUP,
            packages=[package | {"ext": {MARKUP: "javascript:alert(1)"}}],
            context={MARKUP: MARKUP},
            ext={MARKUP: [MARKUP, {MARKUP: MARKUP}], "items": MARKUP, **ext},
            push_notification_config={"url": receiver.url, "operation_id": "op"},
        )
        reply = await server.invoke("create_media_buy", request, caller)
        return reply.structured_content.get("task_id")

    with Receiver(answer=lambda _: REFUSING) as receiver:
        waiting, rejected = await send(refuse=MARKUP), await send()
        await send(error=MARKUP)
        await send(crash=MARKUP)
        await server.invoke("create_media_buy", {MARKUP: MARKUP, "media_buy_id": MARKUP}, caller)
        await server.tasks.reject(rejected, AdcpError("TERMS_REJECTED", MARKUP))
        await until(server.webhooks.dead_letters)
    await server.buyers.add(caller.principal)
    for id, text in (MARKUP, MARKUP), ("link", " javascript:alert(1)"), ("urgent", MARKUP):
        await server.shared.put("notes", id, {"id": id, "text": text})

    async with desk(app) as at:
        pages = await at.crawl()
        await at.go(f"/tasks/{waiting}")
        pages["/console/question"] = await at.press("Approve")
        pages["/console/refusal"] = await at.press("Yes, approve")
    showing = set()
    for link, page in pages.items():
        if not link.endswith("/preview"):
            assert_only_text(page)
            showing |= set(re.findall(r"^/console/(\w+)", link)) if MARKUP in page.text else set()
    assert MARKUP in pages["/console"].text
    assert showing == {
        "tasks", "buyers", "unsettled", "webhooks", "calls", "activity", "notes", "question",
        "refusal",
    }  # fmt: skip


@pytest.mark.parametrize("id", ["a/b", "..", "100%", "~41", "a?b#c", "é 😀", "{id}", "a\nb"])
async def test_any_text_can_be_a_part_of_a_path(app, id):
    await app.server.shared.put("notes", id, {"id": id, "text": "hi"})
    async with desk(app) as at:
        await at.follow((await at.go("/notes")).links[-1])
        assert "Shouted" in (await at.press("Shout")).text
    assert (await app.server.shared.get("notes", id))["text"] == "hi!"


async def test_tasks_are_paged_oldest_first_and_hide_nothing_else_on_home(app, order):
    for number in range(30):
        await order(brand={"domain": f"b{number}.example"})
    await order(ext={"crash": True})
    async with desk(app) as at:
        assert "may or may not have happened" in at.page.text
        assert "More are waiting" in at.page.text and "Calls31" in at.page.text
        first = await at.go("/tasks")
        second = await at.follow(first.links[-1])
        assert (await at.go("/tasks?cursor=nonsense")).status == 400
    numbers = [re.findall(r"b(\d+)\.example", page.text) for page in (first, second)]
    assert numbers == [[*map(str, range(25))], [*map(str, range(25, 30))]]


async def test_a_webhooks_credentials_are_not_shown(make_app):
    app = await make_app(outbound_loopback_only=True)
    secret = {"schemes": ["Bearer"], "credentials": "s" * 40}
    config = {"url": "http://127.0.0.1:9/", "authentication": secret, "operation_id": "op"}
    request = buy_request(push_notification_config=config)
    reply = await app.server.invoke("create_media_buy", request, AuthInfo("acme", ["buy"]))
    async with desk(app) as at:
        page = await at.go(f"/tasks/{reply.structured_content['task_id']}")
    assert "127.0.0.1:9" in page.text and "s" * 40 not in page.text


@pytest.mark.parametrize("way", ["Approve", "Reject", "Complete with this reply"])
async def test_a_task_that_may_have_been_booked_needs_the_operators_word(app, order, way):
    async def hang_up(request, ctx):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await app.server.tasks.complete(task := await order(), hang_up)

    async def decide(**fields):
        await at.go(f"/tasks/{task}")
        question = await at.press(way, reason="No", **fields)
        return await at.send(question.forms[-1])

    async with desk(app) as at:
        assert (await decide(reply="{}")).status == 422
        reply = json.dumps(buy_reply())
        assert (await decide(no_effect="yes", reply=reply)).status == 200
    ended = "rejected" if way == "Reject" else "completed"
    assert (await app.server.tasks.get(task)).status == ended


async def test_calls_are_searched_by_the_publishers_days(app, order):
    await asyncio.gather(order("acme"), order("globex", ext={"error": "No such product"}))
    async with desk(app) as at:
        page = await at.go("/calls?failed=yes")
        assert "No such product" in page.text and "acme" not in page.text
        assert "No calls found" in (await at.go("/calls?to=2020-01-01")).text
        page = await at.go("/calls?from=yesterday")
        assert page.status == 400 and "'yesterday' is not a day" in page.text


@pytest.mark.parametrize("path", ["/calls?buyer=needle", "/activity?operator=needle"])
async def test_a_long_search_says_how_far_it_got_and_goes_on(app, monkeypatch, path):
    monkeypatch.setattr(history, "CALLS_READ", 1)
    monkeypatch.setattr(history, "ACTIONS_READ", 1)
    async with desk(app) as at:
        for name in "needle", *["hay"] * 200:
            await app.runtime.history.refused(name, "RATE_LIMITED", f"By {name}", None)
            with acting_as(name):
                await app.server.actions.record("orders.pause", f"By {name}")
        page = await at.go(path)
        assert "looks further back" in page.text and "By needle" not in page.text
        while following := re.search(r'rel="next" href="[^"]*(cursor=[^"&]*)', page.response.text):
            page = await at.go(f"{path}&{following[1]}")
        assert "By needle" in page.text


async def test_no_number_or_date_of_a_buyers_breaks_a_page_or_is_rounded(app, order):
    ext = {
        "huge": 1e308,
        "endless": 10**4000,
        "bid": 0.00035,
        "first": "0001-01-01T00:00:00+14:00",
        "deep": [[[[[[1]]]]]],
    }
    task = await order(end_time="9999-12-31T23:59:59-12:00", ext=ext)
    async with desk(app) as at:
        page = await at.go(f"/tasks/{task}")
    assert "End time 31 Dec 9999" in page.text and "Bid 0.00035" in page.text
    assert Formats().money(1e308, "USD").startswith("$100,000,")
    assert Formats().money(10**4000, "USD") == "$10" + ",000" * 1333 + ".00"


async def test_broken_addresses_and_bodies_are_refused_and_are_no_fault(app, caplog):
    async with desk(app) as at:
        for path in "/tasks/~FF", "/tasks/%00", "/unsettled/%F0", "/tasks/" + "a" * 3000:
            assert (await at.go(path)).status == 404
        for path in "/buyers/" + "é" * 3000, "/tasks?status=%FF", "/activity?about=%00&self=1":
            assert (await at.go(path)).status == 200
        for kind in "multipart/form-data", "multipart/form-data; boundary=b":
            headers = {"content-type": kind}
            sent = await at.http.post("/console/sign-in", content=b"nonsense", headers=headers)
            assert sent.status_code == 400
        assert (await at.http.delete("/console")).status_code == 405
    assert "failed to serve" not in caplog.text


def test_money_and_dates_follow_the_locale_and_the_time_zone():
    formats = Formats("Pacific/Auckland", "de-DE")
    assert formats.money(1234.505, "EUR").split() == ["1.234,51", "€"]
    assert formats.money("1234.5", "JPY").split() == ["1.235", "¥"]
    assert formats.time("2030-01-31T23:30:00Z") == "01.02.2030, 12:30"
    assert formats.date("2030-01-31") == Formats("America/Adak", "de").date("2030-01-31")
    assert formats.money(None, "EUR") == formats.date(None) == "—"
