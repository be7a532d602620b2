"""Sends a request that has passed the middleware to its endpoint."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar, cast

from starlette.authentication import AuthCredentials, SimpleUser, UnauthenticatedUser
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http import json
from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.json import Json
from adcp_http.middleware.auth.expiry import serve_until_expiry

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class AgentRoute(Route):
    """One of the agent's own endpoints: an ASGI app that checks method and credentials itself."""

    def __init__(self, path: str, app: ASGIApp) -> None:
        # Named by its path, so that it never takes the name of a route of the user's.
        super().__init__(path, app, name=path)
        self.app, self.methods = app, None  # `Route` takes a function for one of a `Request`

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """Starlette's pattern would also pass the path with a line break after it."""
        return (Match.NONE, {}) if scope["path"].endswith("\n") else super().matches(scope)


class Routes:
    """Looks our own endpoints up by exact path. The rest is for Starlette's router."""

    def __init__(self, endpoints: dict[str, ASGIApp], others: ASGIApp) -> None:
        self._endpoints = endpoints
        self._others = others

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return self._others(scope, receive, send)
        return self._endpoints.get(scope[EXCHANGE].path, self._others)(scope, receive, send)


class UserRoutes:
    """What the user added to the app. It needs a caller, unless it is marked `public`."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        router = self._router
        if scope["type"] == "lifespan":
            return await router(scope, receive, send)
        caller = scope[EXCHANGE].auth_info
        if "user" not in scope:  # or the user's own `AuthenticationMiddleware` has had its say
            scope["user"] = SimpleUser(caller.principal) if caller else UnauthenticatedUser()
            scope["auth"] = AuthCredentials(["authenticated", *caller.scopes] if caller else [])
        if caller is not None:
            return await serve_until_expiry(router, caller, scope, receive, send)
        is_public = _is_public(router.routes, scope)
        if is_public is None:
            is_public = router.default is not_found or isinstance(router.default, _Public)
        if not is_public:
            problem = (
                "This route needs credentials: send Authorization: Bearer <token>. "
                "Its owner can open it with adcp_http.public"
            )
            raise Refusal(401, "auth_missing", problem)
        return await router(scope, receive, send)


class _Public(partial[Any]):
    """A partial, because Starlette looks through one to tell a function from an app."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)


def public(endpoint: Endpoint) -> Endpoint:
    """The same endpoint or ASGI app, for a route or mount that needs no credentials."""
    if not callable(endpoint) or isinstance(endpoint, BaseRoute):
        raise TypeError('public takes an endpoint or an app, as in Route("/path", public(page))')
    return cast(Endpoint, _Public(endpoint))


def _is_public(routes: Iterable[BaseRoute], scope: Scope) -> bool | None:
    """Of the route that Starlette will choose. None if there is none."""
    by_path = None
    for route in routes:
        match, found = route.matches(scope)
        if match is Match.NONE:
            continue
        marked = isinstance(found.get("endpoint"), _Public)
        if match is Match.FULL:
            return marked or bool(_is_public(getattr(route, "routes", ()), {**scope, **found}))
        if by_path is None:
            by_path = marked
    return by_path


class AsIfMounted:
    """Passes a request to an app as though it had been sent below the app's prefix."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        prefix = root + self._prefix
        below = {"root_path": prefix, "path": prefix + scope["path"].removeprefix(root)}
        await self._app({**scope, **below}, receive, send)


def document(content: Callable[[Exchange], Awaitable[Json]]) -> ASGIApp:
    """An endpoint that answers GET with JSON."""

    async def encoded(exchange: Exchange) -> bytes:
        return json.encode(await content(exchange))

    return page(encoded, "application/json")


def page(content: Callable[[Exchange], Awaitable[bytes]], media_type: str) -> ASGIApp:
    async def endpoint(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("GET", "HEAD"):
            raise Refusal(405, "bad_request", "Use GET", headers=[(b"allow", b"GET, HEAD")])
        await Response(await content(scope[EXCHANGE]), media_type=media_type)(scope, receive, send)

    return endpoint


async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] != "http":
        return await send({"type": "websocket.close"})
    raise Refusal(404, "bad_request", "There is nothing at this path. MCP is at /mcp")
