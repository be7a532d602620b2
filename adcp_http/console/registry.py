"""`Pages`: what an agent, or the console itself, adds to the console."""

import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from markupsafe import Markup
from starlette.responses import Response

from adcp_http.console.formats import Formats

Handler = Callable[..., Awaitable[Response]]
H = TypeVar("H", bound=Handler)
Kind = Literal["page", "action", "preview"]


@dataclass(frozen=True)
class Need:
    """Something that waits for a person, on Home."""

    title: str
    url: str
    since: datetime | str
    kind: str = "To do"
    detail: str = ""
    tone: str = "warning"


@dataclass(frozen=True)
class TaskView:
    """A task in the agent's own words."""

    body: Markup
    shown: Any = None
    """Whatever the decision rests on. If it has changed since, the task is shown again."""


Needs = TypeVar("Needs", bound=Callable[..., Awaitable[Iterable[Need]]])
Title = TypeVar("Title", bound=Callable[..., Awaitable[str | None]])
View = TypeVar("View", bound=Callable[..., Awaitable[TaskView | None]])
Decision = TypeVar("Decision", bound=Callable[..., Awaitable[object]])
Section = TypeVar("Section", bound=Callable[..., Awaitable[Markup | None]])
Localise = TypeVar("Localise", bound=Callable[..., Awaitable[Formats]])
Name = TypeVar("Name", bound=Callable[..., Awaitable[str]])
Hook = TypeVar("Hook", bound=Callable[..., Any])


@dataclass(frozen=True)
class Endpoint:
    kind: Kind
    path: str
    handler: Handler
    nav: str | None = None
    icon: str = "page"


class Pages:
    """Give it to `server.add_pages`. Every function is async, and takes a `Visit` first."""

    def __init__(self, templates: Path | None = None, *, stylesheet: Path | None = None) -> None:
        """`stylesheet` is added to the end of the console's own."""
        self.templates, self.stylesheet = templates, stylesheet
        self.endpoints: list[Endpoint] = []
        self.hooks: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)

    def page(self, path: str, *, nav: str | None = None, icon: str = "page") -> Callable[[H], H]:
        """Answers GET, and changes nothing. `nav` is its name in the menu."""
        return self._endpoint("page", path, nav, icon)

    def action(self, path: str) -> Callable[[H], H]:
        """Answers a form from `ui.form`, once, for an operator who may change things."""
        return self._endpoint("action", path)

    def preview(self, path: str) -> Callable[[H], H]:
        """A page for `ui.preview`'s frame. It may load from any https host, in a sandbox."""
        return self._endpoint("preview", path)

    def needs(self, function: Needs) -> Needs:
        """(visit) gives the oldest few things that wait for a person."""
        return self._hook("needs", function)

    def task_title(self, function: Title) -> Title:
        """(visit, task) gives one line for lists, or None."""
        return self._hook("task_title", function)

    def task_view(self, function: View) -> View:
        """(visit, task) gives what is shown in place of the request's fields, or None."""
        return self._hook("task_view", function)

    def approve(self, function: Decision) -> Decision:
        """(visit, task, shown) is called in place of `server.tasks.approve`."""
        return self._hook("approve", function)

    def reject(self, function: Decision) -> Decision:
        """(visit, task, reason) is called in place of `server.tasks.reject`."""
        return self._hook("reject", function)

    def buyer_section(self, function: Section) -> Section:
        """(visit, principal) gives more for a buyer's page, or None."""
        return self._hook("buyer_section", function)

    def formats(self, function: Localise) -> Localise:
        """(visit) gives the time zone and locale of every page."""
        return self._hook("formats", function)

    def agent_name(self, function: Name) -> Name:
        """(visit) gives the name on every page. At the sign-in page, there is no operator yet."""
        return self._hook("agent_name", function)

    def _endpoint(
        self, kind: Kind, path: str, nav: str | None = None, icon: str = "page"
    ) -> Callable[[H], H]:
        if not path.startswith("/") or (nav and "{" in path):
            raise ValueError(f"{path!r} must begin with /, and have no {{part}} if it has a nav")

        def register(handler: H) -> H:
            _require_async(handler)
            self.endpoints.append(Endpoint(kind, path, handler, nav, icon))
            return handler

        return register

    def _hook(self, name: str, function: Hook) -> Hook:
        _require_async(function)
        self.hooks[name].append(function)
        return function


def _require_async(function: object) -> None:
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"{function!r} must be an async def, to be added to the console")
