"""The console as an ASGI app: who may see a page, and how an action runs once."""

import asyncio
import logging
import mimetypes
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any
from urllib.parse import unquote

from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from adcp_http.actions import acting_as
from adcp_http.concurrency import background_tasks
from adcp_http.console import browsers
from adcp_http.console.forms import Outcome, SentForms, Submission, Ticket
from adcp_http.console.pages import FIRST, LAST, SYSTEM
from adcp_http.console.pages.password import PASSWORD
from adcp_http.console.registry import Endpoint, Pages
from adcp_http.console.site import Site
from adcp_http.console.visit import CHANGED, Done, Question, Visit
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.operators import TooManyGuesses
from adcp_http.core.turns import Turn, in_turn
from adcp_http.exchange import EXCHANGE
from adcp_http.middleware.auth.operators import COOKIE, OPERATOR, SIGN_IN
from adcp_http.middleware.rate_limit import client_of
from adcp_http.server import AdcpServer
from adcp_http.settings import ConfigError
from adcp_http.store import StoreUnavailable
from adcp_http.threads import PoolFull

log = logging.getLogger(__name__)

SIGN_OUT, STATIC = "/sign-out", "/static/"
NOTICE = "adcp_notice"
"""A cookie that names the form whose outcome the next page shows."""

ALREADY_SENT = "That form was already sent, so nothing more was done"
UNFINISHED = "That form was sent, but did not finish. Check whether it took effect before you retry"


class Console:
    def __init__(self, server: AdcpServer, ipv6_prefix: int) -> None:
        self._server, self._ipv6_prefix = server, ipv6_prefix
        self.site = Site([*FIRST, *_load(server.pages), *LAST], SYSTEM)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        token = request.cookies.get(COOKIE, "")
        client = client_of(scope[EXCHANGE].ip, self._ipv6_prefix)
        visit = Visit(self._server, self.site, scope[EXCHANGE], scope[OPERATOR], token, client)
        try:
            response = await self._answer(visit, request, token)
        except HTTPException as error:
            response = _error_page(visit, error.status_code, error.detail)
        except (StoreUnavailable, PoolFull) as error:
            log.error("The console cannot serve %r: %r", visit.path, error)
            response = _error_page(visit, 503, "The agent cannot do this just now. Try again soon")
        except Exception:
            log.exception("The console failed to serve %r", visit.path)
            response = _error_page(visit, 500, "Something failed. The agent's log has the cause")
        browsers.protect(response, visit.http)
        await response(scope, receive, send)

    async def _answer(self, visit: Visit[Any], request: Request, token: str) -> Response:
        posted = request.method == "POST"
        if not posted and request.method not in ("GET", "HEAD"):
            raise HTTPException(405, "The console takes only GET and POST")
        if visit.path.startswith(STATIC):
            return self._asset(visit.path.removeprefix(STATIC))
        if browsers.is_from_elsewhere(visit.http, posted=posted):
            raise HTTPException(403, "This came from another site, so nothing was done")
        if not visit.signed_in and visit.path != SIGN_IN:
            return RedirectResponse(visit.url(SIGN_IN, next=visit.here), 303)

        await self._server.start()
        for hook in self.site.hooks("agent_name"):
            visit.agent_name = await hook(visit)
        if visit.path == SIGN_IN:
            return await self._sign_in(visit, request)
        for hook in self.site.hooks("formats"):
            visit.formats = await hook(visit)
        with acting_as(visit.operator.name):
            if posted:
                return await self._take_form(visit, request, token)
            return await self._show_with_notice(visit, request.cookies.get(NOTICE))

    def _asset(self, name: str) -> Response:
        if name not in self.site.assets:
            raise HTTPException(404, "There is no such file")
        lasting = {"cache-control": "public, max-age=31536000, immutable"}
        return Response(self.site.assets[name], 200, lasting, mimetypes.guess_type(name)[0])

    async def _sign_in(self, visit: Visit[Any], request: Request) -> Response:
        wanted = visit.query.get("next", "")
        is_ours = wanted.startswith("/") and "/." not in unquote(wanted).replace("\\", "/")
        onward = RedirectResponse(visit.url("") + (wanted if is_ours else ""), 303)
        status = 200
        if request.method == "POST":
            visit.submission, _ = await Submission.of(request)
            name, password = visit.field("name"), visit.submission.form.get("password", "")
            try:
                operators = self._server.operators
                if token := await operators.sign_in(name, password, client=visit.client):
                    return browsers.set_cookie(onward, visit, COOKIE, token)
                status, visit.problem = 403, "That name and password do not match"
            except TooManyGuesses as error:
                status, visit.problem = 429, str(error)
            log.warning("A sign-in from %s failed", visit.http.ip)
        elif visit.signed_in:
            return onward
        elif "ended" in visit.query:
            visit.problem = "Your sign-in has ended, so nothing was done"
        elif "changed" in visit.query:
            visit.notice = "Sign in with your new password"
        return _with_status(visit.render("console/sign_in.html"), status)

    async def _show_with_notice(self, visit: Visit[Any], nonce: str | None) -> Response:
        if not (nonce and nonce.isascii() and nonce.isalnum()):
            return await self._show(visit)
        outcome = await SentForms(self._server.store).outcome(nonce[:100])
        visit.notice = outcome.message if outcome else None
        return browsers.set_cookie(await self._show(visit), visit, NOTICE, None)

    async def _show(self, visit: Visit[Any]) -> Response:
        endpoint, parts = self._find(visit, posted=False)
        try:
            response = await endpoint.handler(visit, **parts)
        except Exception as error:
            if (problem := _refusal_in(error)) is None:
                raise
            raise HTTPException(404 if isinstance(error, LookupError) else 400, problem) from None
        return browsers.sandboxed(response) if endpoint.kind == "preview" else response

    def _find(self, visit: Visit[Any], *, posted: bool) -> tuple[Endpoint, dict[str, str]]:
        if found := self.site.find(visit.path, posted=posted):
            return found
        raise HTTPException(404, "There is no such page")

    async def _take_form(self, visit: Visit[Any], request: Request, token: str) -> Response:
        if visit.operator.view_only and visit.path not in (SIGN_OUT, PASSWORD):
            raise HTTPException(403, "Your sign-in is view-only, so nothing was done")
        visit.submission, signed = await Submission.of(request)
        visit.ticket = ticket = Ticket.read(signed, token)
        if ticket is None or ticket.action != visit.with_query():
            raise HTTPException(403, "That form is from an earlier sign-in. Open its page again")
        if visit.path == SIGN_OUT:
            await self._server.operators.sign_out(token)
            leaving = RedirectResponse(visit.url(SIGN_IN), 303)
            return browsers.set_cookie(leaving, visit, COOKIE, None)
        # In a task of its own, so that a browser that hangs up leaves nothing half done.
        answer = await asyncio.shield(background_tasks.spawn(self._act_in_turn(visit, ticket)))
        if isinstance(answer, Response):
            return answer
        if answer.to is None:
            return await self._show_again(visit, ticket, answer.message)
        return browsers.set_cookie(RedirectResponse(answer.to, 303), visit, NOTICE, ticket.nonce)

    async def _act_in_turn(self, visit: Visit[Any], ticket: Ticket) -> Response | Outcome:
        """A second click, or a second operator, waits for the first and then sees what it did."""
        options = self._server.options
        turn = Turn(self._server.store, options.lease_seconds, "", [("console", visit.path)])
        try:
            async with in_turn(turn, options.turn_wait_seconds):
                return await self._act_once(visit, ticket)
        except AdcpError:
            return Outcome("", "This is still being done. Look again in a moment")

    async def _act_once(self, visit: Visit[Any], ticket: Ticket) -> Response | Outcome:
        endpoint, parts = self._find(visit, posted=True)
        forms, nonce = SentForms(self._server.store), ticket.nonce
        sent = visit.digest_of_form()
        if earlier := await forms.claim(nonce, Outcome(sent, UNFINISHED)):
            return earlier if earlier.sent == sent else Outcome(sent, ALREADY_SENT)
        try:
            if ticket.confirmed:
                if (kept := await forms.kept(nonce)) is None:
                    raise ValueError("That question was left too long, so nothing was done")
                visit.submission = kept
            response = await endpoint.handler(visit, **parts)
        except Question as question:
            await forms.keep(nonce, visit.submission)
            return question.page
        except Exception as error:
            if (problem := _refusal_in(error)) is None:
                raise
            await forms.finish(nonce, outcome := Outcome(sent, problem))
            return outcome
        if isinstance(response, Done):
            await forms.finish(nonce, outcome := Outcome(sent, response.message, response.to))
            return outcome
        await forms.finish(nonce, Outcome(sent, ALREADY_SENT))  # The page may hold a secret.
        return response

    async def _show_again(self, visit: Visit[Any], ticket: Ticket, problem: str) -> Response:
        path, _, query = ticket.page.partition("?")
        visit.path, visit.query, visit.problem = unquote(path) or "/", QueryParams(query), problem
        try:
            return _with_status(await self._show(visit), 422)
        except HTTPException:
            raise HTTPException(422, problem) from None


def _load(named: Sequence[object]) -> list[Pages]:
    found = []
    for given in named:
        pages = resolve_name(given) if isinstance(given, str) else given
        for each in pages if isinstance(pages, list | tuple) else [pages]:
            if not isinstance(each, Pages):
                raise ConfigError(f"add_pages was given {given!r}, which is not a Pages")
            found.append(each)
    return found


def _refusal_in(error: Exception) -> str | None:
    """The message of an error that is meant for a person. Any other is a fault."""
    if isinstance(error, StoreUnavailable | KeyError | IndexError):
        return None
    if isinstance(error, AdcpError):
        return error.message
    if isinstance(error, DocumentChanged):
        return CHANGED
    return str(error) if isinstance(error, LookupError | ValueError) else None


def _error_page(visit: Visit[Any], status: int, message: str) -> Response:
    visit.problem = None
    return _with_status(visit.render("console/error.html", status=status, message=message), status)


def _with_status(response: Response, status: int) -> Response:
    response.status_code = status
    return response
