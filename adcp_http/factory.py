"""Wires the layers into an app. No other module knows them all."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.discovery import Discovery
from adcp_http.edge.auth import Authenticate
from adcp_http.edge.stack import Edge
from adcp_http.exchange import Exchange
from adcp_http.jsontext import Json
from adcp_http.options import HttpTransportOptions
from adcp_http.routing import Routes, document, not_found
from adcp_http.server import AdcpServer
from adcp_http.transports.http import McpEndpoints
from adcp_http.transports.jsonrpc import word_refusal


def create_app(
    server: AdcpServer,
    options: HttpTransportOptions | None = None,
    *,
    authenticate: Authenticate | None = None,
) -> "AdcpApp":
    """A Starlette app that serves `server`. Options default to the environment and TOML."""
    if not isinstance(server, AdcpServer):
        raise TypeError(f"create_app needs an AdcpServer, not {type(server).__qualname__}")
    return AdcpApp(server, options or HttpTransportOptions(), authenticate)


class AdcpApp(Starlette):
    def __init__(
        self, server: AdcpServer, options: HttpTransportOptions, authenticate: Authenticate | None
    ) -> None:
        super().__init__(lifespan=self._lifespan)
        self.router.default = not_found
        self.server = server
        discovery = Discovery(server, options, ["/mcp"])
        server.configure(options, declare=discovery.declare)
        self._mcp = McpEndpoints(server, options)
        self._endpoints = {"/health": document(_health), **discovery.routes, **self._mcp.routes}
        self._routes = Routes(self._endpoints, self._other_routes)
        self.edge = Edge(
            _verifying_signatures(self._routes, server, options),
            options,
            store=server.store,
            word_refusal=word_refusal,
            authenticate=authenticate,
            bind_host=options.host,
            other_credentials=options.signing_enabled,
        )

    def build_middleware_stack(self) -> ASGIApp:
        """Starlette's error pages are left out: the edge words every failure, with its headers."""
        app: ASGIApp = self.edge
        for layer, args, kwargs in reversed(self.user_middleware):
            app = layer(app, *args, **kwargs)
        return app

    async def _other_routes(self, scope: Scope, receive: Receive, send: Send) -> None:
        await ExceptionMiddleware(self.router, self.exception_handlers)(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self.server.webhooks.start()
        try:
            yield
        finally:
            await self._mcp.close()
            await self.edge.close()
            await self.server.close()


def _verifying_signatures(
    app: ASGIApp, server: AdcpServer, options: HttpTransportOptions
) -> ASGIApp:
    if not options.signing_enabled:
        return app
    from adcp_http.transports.signed import SignedRequests  # brings cryptography

    release = server.get_adcp_version()
    return SignedRequests(
        app, options, store=server.store, release=release, operations=server.tools
    )


async def _health(exchange: Exchange) -> Json:
    return {"status": "ok"}
