"""The console in process, as a browser with no scripts would use it."""

import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from html.parser import HTMLParser

import httpx2

OPERATOR, VIEWER, PASSWORD = "ana", "viv", "correct horse battery"

MARKUP = """"'><script>alert(1)</script><img src=x onerror=alert(1)><x-injected>{{7*191}}"""
"""For every field that a buyer controls."""


async def add_operators(operators):
    await operators.add(OPERATOR, PASSWORD)
    await operators.add(VIEWER, PASSWORD, view_only=True)


@dataclass
class Form:
    action: str
    method: str
    fields: dict = field(default_factory=dict)
    button: str = ""


class Document(HTMLParser):
    """A reply, with its `text`, `links`, `forms`, and each tag with its attributes."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.tags, self.links, self.forms = [], [], []
        self._texts, self._inside, self._field = [], None, None
        if "html" in response.headers.get("content-type", ""):
            self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())

    def form(self, button):
        found = [form for form in self.forms if form.button.strip() == button]
        assert found, f"No button {button!r} in: {self.text}"
        return found[0]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, given := dict(attributes)))
        self._inside = tag
        self._texts.append("" if tag in ("a", "time", "strong", "span") else " ")
        if tag == "a":
            self.links.append(given["href"])
        elif tag == "form":
            self.forms.append(Form(given.get("action"), given.get("method", "get")))
        elif tag in ("input", "textarea", "select") and given.get("type") != "file":
            self._field = given["name"]
            if tag != "select" and (given.get("type") != "checkbox" or "checked" in given):
                self.forms[-1].fields[self._field] = given.get("value", "")
        elif tag == "option" and ("selected" in given or self._field not in self.forms[-1].fields):
            self.forms[-1].fields[self._field] = given["value"]
        elif tag == "button" and given.get("type") == "button":
            self._inside = None

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, text):
        self._texts.append(text)
        if self._inside == "button":
            self.forms[-1].button += text
        elif self._inside == "textarea":
            self.forms[-1].fields[self._field] += text


class Desk:
    """`page` is the last one that was loaded."""

    def __init__(self, http, prefix):
        self.http, self.base, self.page = http, f"{prefix}/console", None

    async def go(self, path):
        return await self.follow(self.base + path)

    async def follow(self, link):
        self.page = Document(await self.http.get(link))
        return self.page

    async def press(self, button, files=None, **fields):
        return await self.send(self.page.form(button), files, **fields)

    async def send(self, form, files=None, **fields):
        response = await self.http.post(form.action, data=form.fields | fields, files=files)
        self.page = Document(response)
        return self.page

    async def sign_in(self, name=OPERATOR, password=PASSWORD):
        await self.go("/sign-in")
        return await self.press("Sign in", name=name, password=password)

    async def crawl(self):
        """Every page that links lead to from Home, by its address."""
        found, waiting = {}, [self.base]
        while waiting:
            if (link := waiting.pop()) not in found:
                found[link] = page = await self.follow(link)
                assert page.status == 200, (link, page.text)
                waiting += [each for each in page.links if each.startswith(self.base)]
        return found


@asynccontextmanager
async def desk(app, operator=OPERATOR, *, prefix="", url="http://localhost", **client):
    """Signed in, unless `operator` is None. `add_operators` first."""
    async with httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url=url, follow_redirects=True, **client
    ) as http:
        at = Desk(http, prefix)
        if operator:
            assert (await at.sign_in(operator)).status == 200, at.page.text
        yield at


def routes_of(app):
    """The method and path of each of the console's routes, the agent's own too."""
    return [
        ("POST" if endpoint.kind == "action" else "GET", re.sub("{.*?}", "x", endpoint.path))
        for endpoint in app.console.site.endpoints
    ]


def assert_only_text(page):
    """That nothing of `MARKUP` became a tag, an attribute or a link, or was evaluated."""
    assert "1337" not in re.sub(r"\w{5,}", "", page.text)
    for tag, attributes in page.tags:
        assert tag != "x-injected" and attributes.get("src") != "x"
        assert tag != "script" or "/console/static/" in attributes["src"]
        assert not [name for name in attributes if name.startswith("on") or name == "style"]
        assert re.match("/|#|https?://|mailto:", attributes.get("href") or "/")
