"""Pages that use all that an agent can add."""

from pathlib import Path

from markupsafe import Markup
from starlette.responses import HTMLResponse

from adcp_http import new_id
from adcp_http.console import Formats, Need, Pages, TaskView

pages = Pages(Path(__file__).with_name("templates"))


@pages.page("/notes", nav="Notes")
async def notes(visit):
    found = await visit.server.shared.list("notes", **visit.paging)
    return visit.render("notes.html", notes=found)


@pages.action("/notes")
async def add(visit):
    if (text := visit.field("text", required=True)) == "bug":
        raise KeyError("secret-in-the-message")
    if visit.field("kind") == "rude":
        raise ValueError("Be polite")
    id = visit.field("id") or new_id("note")
    await visit.server.shared.put("notes", id, {"id": id, "text": text})
    return visit.done("Noted")


@pages.page("/notes/{id}")
async def note(visit, id):
    if (found := await visit.server.shared.get("notes", id)) is None:
        raise LookupError("There is no such note")
    return visit.render("note.html", note=found)


@pages.action("/notes/{id}/shout")
async def shout(visit, id):
    found = await visit.server.shared.get("notes", id)
    visit.require_unchanged(found["text"])
    await visit.server.shared.put("notes", id, found | {"text": found["text"] + "!"})
    return visit.done("Shouted")


@pages.preview("/notes/{id}/preview")
async def preview(visit, id):
    return HTMLResponse((await visit.server.shared.get("notes", id))["text"])


@pages.action("/notes/import")
async def upload(visit):
    lines = visit.file("file").content.decode().splitlines()
    had = len(await visit.server.shared.list("notes"))
    detail = Markup("<p>{} new, beside {} old</p>").format(len(lines), had)
    visit.confirm("Add these notes?", detail, button="Yes, add them", danger=False)
    for line in lines:
        await visit.server.shared.put("notes", id := new_id("note"), {"id": id, "text": line})
    return visit.done(f"Added {len(lines)}")


@pages.page("/notes/export")
async def export(visit):
    lines = (found["text"] + "\n" async for found in visit.server.shared.each("notes"))
    return visit.download('nötes "all".txt', lines, "text/plain")


@pages.needs
async def urgent(visit):
    found = await visit.server.shared.get("notes", "urgent")
    return [Need(found["text"], visit.url("/notes"), "2020-01-01T00:00:00Z")] if found else []


@pages.task_view
async def with_its_note(visit, task):
    found = await visit.server.shared.get("notes", task.id)
    return found and TaskView(Markup("<p>Our note: {}</p>").format(found["text"]), found["text"])


@pages.buyer_section
async def greeting(visit, principal):
    return visit.fragment("greeting.html", principal=principal)


@pages.formats
async def in_london(visit):
    return Formats("Europe/London", "en_GB")
