"""Wires the layers into an app. No other module knows them all."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.discovery import Discovery
from adcp_http.edge.auth import Authenticate
from adcp_http.edge.stack import Edge
from adcp_http.edge.tokens import generated_token
from adcp_http.exchange import Refusal
from adcp_http.lifecycle import AppLifecycle
from adcp_http.operations.metrics import Metrics, metrics_for
from adcp_http.operations.observer import Observer
from adcp_http.operations.probes import METRICS_TYPE, Readiness, Scrape, health, refuse_unfit
from adcp_http.operations.request_ids import RequestIds
from adcp_http.operations.serverless import NoStore
from adcp_http.options import HttpTransportOptions
from adcp_http.routing import Routes, document, not_found, page
from adcp_http.server import AdcpServer
from adcp_http.settings import ConfigError
from adcp_http.store import Store
from adcp_http.transports.a2a.endpoints import A2aEndpoints
from adcp_http.transports.jsonrpc import word_refusal
from adcp_http.transports.mcp.endpoints import McpEndpoints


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
        self.server, self.options = server, options

        store = _store_for(server, options)
        metrics = metrics_for(options, store, server.name)
        self._observer = Observer(metrics, logs=options.call_log, serverless=options.serverless)
        discovery = Discovery(server, options)
        server.configure(
            options, store=store, declare=discovery.declare, observe=self._observer.observe
        )

        secured, serverless = options.auth != "none", options.serverless
        mcp = McpEndpoints(server, options, serverless=serverless)
        a2a = A2aEndpoints(server, options, mcp.streams, secured=secured, serverless=serverless)
        endpoints = discovery.routes | mcp.routes | a2a.routes
        routes = Routes(endpoints, self._other_routes)
        self.edge = Edge(
            RequestIds(_verifying_signatures(routes, server, options)),
            options,
            store=store,
            word_refusal=self._word_refusal,
            authenticate=authenticate,
            serverless=serverless,
            bind_host=options.host,
            other_credentials=options.signing_enabled,
        )
        self.lifecycle = AppLifecycle(self.edge, server, mcp, self._observer, options)
        endpoints |= self._probes(metrics)

    async def close(self) -> None:
        """What the end of the lifespan does. A mounted app gets none, so its host may call this."""
        await self.lifecycle.close()

    def build_middleware_stack(self) -> ASGIApp:
        """Starlette's error pages are left out: the edge words every failure, with its headers."""
        if self.exception_handlers.keys() & {500, Exception}:
            raise ConfigError(
                "The agent words every unhandled error itself: register your exception handler "
                "for a narrower class than Exception, and not for 500"
            )
        app: ASGIApp = self.lifecycle
        for layer, args, kwargs in reversed(self.user_middleware):
            app = layer(app, *args, **kwargs)
        return app

    def _probes(self, metrics: Metrics | None) -> dict[str, ASGIApp]:
        ready = Readiness(self.server.store, lambda: self.lifecycle.stopping)
        probes = {"/health": document(health), "/ready": document(ready)}
        if metrics is not None:
            token, token_file = self.options.metrics_token, self.edge.token_file
            if token is None and token_file is not None:
                token = generated_token(token_file)
            probes["/metrics"] = page(Scrape(metrics, token, self._observer.flush), METRICS_TYPE)
        return probes

    def _word_refusal(self, refusal: Refusal) -> bytes:
        self._observer.count_refusal(refusal.status, refusal.reason)
        return word_refusal(refusal)

    async def _other_routes(self, scope: Scope, receive: Receive, send: Send) -> None:
        await ExceptionMiddleware(self.router, self.exception_handlers)(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        try:
            if not self.options.serverless:  # where a lifespan may come with every request
                await refuse_unfit(self.server.store)
            yield
        finally:
            await self.close()


def _store_for(server: AdcpServer, options: HttpTransportOptions) -> Store:
    server.configure(options)
    dies_with_instance = options.serverless and not server.store.shared_between_hosts
    return NoStore() if dies_with_instance else server.store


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
