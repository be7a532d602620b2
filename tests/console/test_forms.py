"""A form acts once, for its own sign-in, on what was shown."""

import asyncio

import pytest

from adcp_http import ConfigError
from adcp_http.console import Pages
from tests.console import agent
from tests.support.console import Form, desk


async def texts(app):
    return [note["text"] async for note in app.server.shared.each("notes")]


async def test_a_form_sent_many_times_to_two_workers_acts_once(make_app, store_url):
    apps = [await make_app(agent.build(store_url)) for _ in range(2)]
    async with desk(apps[0]) as first, desk(apps[1], None, cookies=first.http.cookies) as second:
        form = (await first.go("/notes")).form("Add")
        sends = (at.send(form, text="once") for at in [first, second] * 2)
        assert [page.status for page in await asyncio.gather(*sends)] == [200] * 4
        assert "Noted" in (await second.send(form, text="once")).text
        edited = await second.send(form, text="twice")
        assert "already sent" in edited.text and edited.form("Add").fields["text"] == "twice"
    assert await texts(apps[0]) == ["once"]


async def test_of_two_operators_at_once_one_acts(make_app):
    apps = [await make_app(), await make_app()]
    await apps[0].server.shared.put("notes", "a", {"id": "a", "text": "hi"})
    async with desk(apps[0]) as first, desk(apps[1]) as second:
        for at in first, second:
            await at.go("/notes/a")
        pages = await asyncio.gather(first.press("Shout"), second.press("Shout"))
    assert sorted(page.status for page in pages) == [200, 422]
    assert await texts(apps[0]) == ["hi!"]


async def test_a_stale_form_comes_back_with_the_other_operators_values(app):
    await app.server.buyers.add("initech")
    async with desk(app) as at:
        await at.go("/buyers/initech")
        await app.server.buyers.change("initech", limit="5/minute")
        page = await at.press("Save access", limit="9/minute")
    assert page.status == 422 and page.form("Save access").fields["limit"] == "5/minute"


async def test_a_ticket_is_for_one_sign_in_and_one_action(app):
    async with desk(app) as at, desk(app) as other:
        form = (await at.go("/notes")).form("Add")
        altered = {"_ticket": "A" + form.fields["_ticket"][1:]}
        refused = [
            await other.send(form, text="a"),
            await at.send(Form("/console/buyers", "post", form.fields), name="a"),
            await at.send(form, text="a", **altered),
            await at.send(form, text="a", _ticket="é"),
            await at.send(Form(form.action, "post"), text="a"),
        ]
    assert [page.status for page in refused] == [403] * 5
    assert await texts(app) == [] and not await app.server.buyers.list()


async def test_a_refusal_keeps_what_was_typed_and_a_fault_shows_nothing(app, caplog):
    async with desk(app) as at:
        await at.go("/notes?x=1")
        page = await at.press("Add", text="two\r\nlines", kind="rude", pinned="yes")
        assert page.status == 422 and "Be polite" in page.text
        kept = {"text": "two\nlines", "kind": "rude", "pinned": "yes"}
        assert page.form("Add").fields.items() > kept.items()
        page = await at.press("Add", kind="kind")
        assert str(page.response.url).endswith("/notes?x=1") and "Noted" in page.text
        assert "Noted" not in (await at.go("/notes")).text

        form = at.page.form("Add")
        page = await at.send(form, text="bug")
        assert page.status == 500 and "secret" not in page.response.text
        assert "KeyError" in caplog.text
        assert "did not finish" in (await at.send(form, text="bug")).text


async def test_a_question_is_asked_again_if_its_detail_changed_and_is_answered_once(app):
    async with desk(app) as at:
        form, files = (await at.go("/notes")).form("Import"), {"file": ("n.txt", b"a\nb\n")}
        reloaded = [await at.send(form, files) for _ in range(2)]
        assert "2 new, beside 0 old" in at.page.text and await texts(app) == []
        await app.server.shared.put("notes", "0", {"id": "0", "text": "old"})
        page = await at.press("Yes, add them")
        assert "has changed since" in page.text and "beside 1 old" in page.text
        assert "Added 2" in (await at.press("Yes, add them")).text
        await at.send(reloaded[0].form("Yes, add them"))
    assert await texts(app) == ["old", "a", "b"]


async def test_a_token_is_shown_once_and_is_not_stored(app):
    async with desk(app) as at:
        form = (await at.go("/buyers")).form("Add buyer")
        token = (await at.send(form, name="initech")).text.split("Bearer ")[1].split()[0]
        again = await at.send(form, name="initech")
    assert "already sent" in again.text and token not in again.text
    assert token not in repr(await app.server.store.scan("", limit=1000))


async def test_a_task_is_not_approved_if_the_agents_view_of_it_has_changed(app, order):
    task = await order()
    await app.server.shared.put("notes", task, {"id": task, "text": "Costs 5"})
    async with desk(app) as at:
        assert "Our note: Costs 5" in (await at.go(f"/tasks/{task}")).text
        await at.press("Approve")
        await app.server.shared.put("notes", task, {"id": task, "text": "Costs 6"})
        page = await at.press("Yes, approve")
        assert "has changed since" in page.text and "Costs 6" in page.text
    assert (await app.server.tasks.get(task)).status == "submitted"


async def test_an_agent_can_title_and_decide_its_tasks(make_app, app, order):
    pages, decided = Pages(), []

    @pages.task_title
    async def title(visit, task):
        return f"Order {task.request['po_number']}"

    @pages.approve
    async def approve(visit, task, shown):
        decided.append((visit.operator.name, task.id))

    @pages.reject
    async def reject(visit, task, reason):
        decided.append(reason)

    app.server.add_pages([pages])
    task = await order(po_number="77")
    async with desk(app) as at:
        assert "Order 77" in at.page.text
        for button, fields in ("Approve", {}), ("Reject", {"reason": " No "}):
            await at.go(f"/tasks/{task}")
            await at.press(button, **fields)
            await at.press(f"Yes, {button.lower()}")
    assert decided == [("ana", task), "No"]


async def test_mistakes_in_an_agents_pages_are_named(app):
    pages = Pages()
    with pytest.raises(TypeError, match="async def"):
        pages.page("/plain")(lambda visit: None)

    @pages.page("/tasks/{other}")
    async def mine(visit, other): ...

    app.server.add_pages(pages)
    with pytest.raises(ConfigError, match="already has /tasks/"):
        _ = app.console
