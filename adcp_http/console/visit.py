"""`Visit`: one request from an operator, and the ways to answer it."""

from collections.abc import AsyncIterable, Iterable
from functools import cached_property
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import msgspec
from markupsafe import Markup
from starlette.datastructures import QueryParams
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse

from adcp_http.console import urls
from adcp_http.console.formats import Formats, words
from adcp_http.console.forms import FIELD, Submission, Ticket, digest
from adcp_http.console.forms import Upload as Upload
from adcp_http.console.site import Site
from adcp_http.core.operators import Operator
from adcp_http.core.paging import Paging
from adcp_http.exchange import Exchange
from adcp_http.middleware.auth.operators import CONSOLE
from adcp_http.server import AdcpServer

Server = TypeVar("Server", bound=AdcpServer, covariant=True)

PAGE_SIZE = 25
CHANGED = "This has changed since you opened the page, so nothing was done. Look again"


class Done(RedirectResponse):
    def __init__(self, message: str, to: str) -> None:
        super().__init__(to, 303)
        self.message, self.to = message, to


class Question(BaseException):
    """Leaves an action, to ask the operator first. `except Exception` must not catch it."""

    def __init__(self, page: Response) -> None:
        self.page = page


class Visit(Generic[Server]):
    """`Visit[MyServer]` gives `server` its type."""

    def __init__(
        self,
        server: Server,
        site: Site,
        http: Exchange,
        operator: Operator | None,
        token: str,
        client: str,
    ) -> None:
        self.server, self.site, self.http = server, site, http
        self.client = client
        """The address that wrong passwords are counted against."""
        self.agent_name, self.formats = server.name, Formats()
        self.path = http.path.removeprefix(CONSOLE) or "/"
        self.query = QueryParams(http.query)
        self.notice: str | None = None
        self.problem: str | None = None
        self.ticket: Ticket | None = None
        self.submission = Submission()
        self.signed_in = operator is not None
        self._operator, self._token = operator, token

    @property
    def operator(self) -> Operator:
        assert self._operator is not None  # Only the sign-in page is shown to anyone else.
        return self._operator

    @property
    def paging(self) -> Paging:
        """`limit` and `cursor`, for the page of a list that `ui.paging` linked to."""
        return {"limit": PAGE_SIZE, "cursor": self.query.get("cursor") or None}

    def url(self, path: str, /, **values: Any) -> str:
        """`url("/orders/{id}", id=…, tab=…)`. Values that the path does not name are the query."""
        return quote(self.http.prefix) + CONSOLE + urls.fill(path, values).removesuffix("/")

    def with_query(self, **changes: Any) -> str:
        """This page, with its query changed."""
        return self.url(quote(self.path, safe="/@"), **{**self.query, **changes})

    # What a form sent

    def field(self, name: str, *, required: bool = False) -> str:
        """Without the spaces around it. Empty if it was not sent, as for an unticked box."""
        value = self.submission.form.get(name, "").strip()
        if required and not value:
            raise ValueError(f"{words(name)} is empty: fill it in")
        return value

    def fields(self, name: str) -> list[str]:
        return self.submission.form.getlist(name)

    def file(self, name: str) -> Upload:
        if name not in self.submission.files:
            raise ValueError("Choose a file first")
        return self.submission.files[name]

    @property
    def shown(self) -> Any:
        """What `ui.form` was given as `shown`. The browser cannot alter it."""
        return self.ticket and self.ticket.shown

    def require_unchanged(self, now: Any) -> None:
        """Refuses the action unless `now` is what the form's page showed."""
        if digest(now) != digest(self.shown):
            raise ValueError(CHANGED)

    def confirm(
        self,
        question: str,
        detail: str | Markup = "",
        *,
        button: str,
        danger: bool = True,
        about: Any = None,
    ) -> None:
        """Returns only once the operator has said yes to exactly this.

        Until then it leaves the action, which runs again from the top with the same fields and
        files. If the question, the detail or `about` differs by then, it asks again.
        """
        assert self.ticket is not None, "Only an action can ask for confirmation"
        asked = digest([question, str(detail).encode(errors="replace"), about])
        if self.ticket.confirmed == asked:
            return
        self.problem = CHANGED if self.ticket.confirmed else None
        answer = self._hidden(msgspec.structs.replace(self.ticket, confirmed=asked))
        asking = {"question": question, "detail": detail, "button": button, "danger": danger}
        raise Question(self.render("console/confirm.html", answer=answer, **asking))

    # Answers

    def render(self, template: str, /, **values: Any) -> Response:
        return HTMLResponse(self.fragment(template, **values).encode(errors="replace"))

    def fragment(self, template: str, /, **values: Any) -> Markup:
        """A part of a page, as a hook or `confirm` takes it."""
        try:
            return Markup(self.site.templates.get_template(template).render(self._names | values))
        except (LookupError, ValueError) as error:  # These would pass for a refusal.
            raise RuntimeError(f"The template {template} failed") from error

    def done(self, message: str, to: str | None = None) -> Response:
        """Ends an action: shows `message` on the page at the URL `to`, or on the form's own."""
        assert self.ticket is not None, "Only an action can be done"
        return Done(message, to or self.url("") + self.ticket.page)

    def download(
        self,
        filename: str,
        content: bytes | str | Iterable[bytes | str] | AsyncIterable[bytes | str],
        media_type: str = "text/csv",
    ) -> Response:
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(filename, '')}"}
        if isinstance(content, bytes | str):
            return Response(content, headers=headers, media_type=media_type)
        return StreamingResponse(content, headers=headers, media_type=media_type)

    # For the console's own templates

    @property
    def here(self) -> str:
        """This page's path and query, below the console."""
        return self.with_query().removeprefix(self.url(""))

    def new_ticket(self, action: str, shown: Any = None) -> Markup:
        # A page that an action rendered cannot be fetched again, so the form's own stands in.
        is_result = self.ticket is not None and self.ticket.action == self.with_query()
        page = self.ticket.page if self.ticket and is_result else self.here
        return self._hidden(Ticket(action, page, shown))

    def was_refused(self, action: str) -> bool:
        """Whether this page is shown again for that form, which then keeps what was typed."""
        return bool(self.problem and self.ticket and self.ticket.action == action)

    @property
    def was_stale(self) -> bool:
        """What was typed would then hide the change that the operator is to look at."""
        return self.problem == CHANGED

    def digest_of_form(self) -> str:
        """With the sign-in's token, so that no password can be guessed from the stored digest."""
        return digest([self._token, self.submission])

    def _hidden(self, ticket: Ticket) -> Markup:
        return Markup('<input type="hidden" name="{}" value="{}">').format(
            FIELD, ticket.signed(self._token)
        )

    @cached_property
    def _names(self) -> dict[str, Any]:
        names: dict[str, Any] = {"visit": self, "url": self.url}
        names["ui"] = self.site.templates.get_template("console/ui.html").make_module(names)
        return names
