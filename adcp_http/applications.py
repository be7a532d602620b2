"""Wires the layers into an app, and orders its middleware. No other module knows them all."""

from collections.abc import AsyncIterator, Callable, Container
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.datastructures import State
from starlette.middleware import Middleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.core.registry import CAPABILITIES
from adcp_http.discovery import Discovery, app_capabilities
from adcp_http.exchange import Refusal
from adcp_http.lifecycle import AppLifecycle
from adcp_http.middleware.auth.authentication import (
    Auth,
    Authenticate,
    AuthSources,
    FindSigner,
    NoAuth,
)
from adcp_http.middleware.auth.metadata import ENDPOINTS, WELL_KNOWN, ResourceMetadata
from adcp_http.middleware.auth.operators import OPERATOR, OperatorAuth, SignIns, is_console
from adcp_http.middleware.auth.tokens import generated_token
from adcp_http.middleware.body import BodyLimit, CheckSignature
from adcp_http.middleware.cors import Cors
from adcp_http.middleware.hosts import HostAndOrigin
from adcp_http.middleware.options import SecurityOptions
from adcp_http.middleware.proxy import HandshakeScheme, Proxy, Trust
from adcp_http.middleware.rate_limit import RateLimit, SharedCounts
from adcp_http.middleware.request_ids import RequestIds
from adcp_http.middleware.security_headers import SecurityHeaders
from adcp_http.middleware.shares import Shares
from adcp_http.middleware.stack import MiddlewareStack, OnRefusal
from adcp_http.operations.gauges import GaugeReader
from adcp_http.operations.metrics import Metrics, metrics_for
from adcp_http.operations.observer import Observer
from adcp_http.operations.probes import METRICS_TYPE, Readiness, Scrape, health, refuse_unfit
from adcp_http.operations.refusals import Refusals
from adcp_http.operations.serverless import NoStore
from adcp_http.options import HttpTransportOptions
from adcp_http.routing import AgentRoute, AsIfMounted, Routes, UserRoutes, document, not_found, page
from adcp_http.server import AdcpServer
from adcp_http.settings import ConfigError
from adcp_http.store import Store
from adcp_http.transports.a2a.endpoints import A2aEndpoints
from adcp_http.transports.jsonrpc import refusal_for, render_refusal
from adcp_http.transports.mcp.endpoints import McpEndpoints
from adcp_http.transports.mcp.runtime import McpRuntime

if TYPE_CHECKING:
    from adcp_http.console.app import Console
    from adcp_http.transports.signed import SignedRequests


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


class _State(State):
    """Makes `limiter` when it is first read, since slowapi is slow to import."""

    def __init__(self, app: "AdcpApp") -> None:
        super().__init__()
        vars(self)["_app"] = app

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "limiter":
                raise
        from adcp_http.middleware.limiter import RouteLimiter

        self.limiter = RouteLimiter(self._app, self._app.options.rate_limit_ipv6_prefix)
        return self.limiter


class AdcpApp(Starlette):
    def __init__(
        self, server: AdcpServer, options: HttpTransportOptions, authenticate: Authenticate | None
    ) -> None:
        super().__init__(lifespan=self.lifespan)
        self.router.default = not_found
        self.state = _State(self)
        self.server, self.options = server, options

        store = _store_for(server, options)
        metrics = metrics_for(options, store, server.name)
        self._observer = Observer(metrics, logs=options.call_log, serverless=options.serverless)
        declare = partial(app_capabilities, options)
        self.runtime = runtime = server.bind(
            options, store=store, declare=declare, observe=self._observer.observe
        )
        runtime.history.serverless = options.serverless
        runtime.history.is_on &= not isinstance(store, NoStore)
        discovery = Discovery(runtime, options)

        secured, serverless = options.auth != "none", options.serverless
        mcp = McpEndpoints(runtime.dispatcher, options, serverless=serverless)
        a2a = A2aEndpoints(runtime, options, mcp.streams, secured=secured, serverless=serverless)
        runtime.dispatcher.challenges_handshake = partial(
            _challenges_handshake, runtime, options, authenticate
        )
        self._endpoints: dict[str, ASGIApp] = {}
        self._probe_paths: set[str] = set()
        routes = Routes(self._endpoints, self._other_routes)
        signed = _verifying_signatures(routes, runtime, options)
        self.stack = build_stack(
            RequestIds(signed or routes),
            options,
            store=store,
            render_refusal=self._render_refusal,
            authenticate=authenticate,
            serverless=serverless,
            bind_host=options.host,
            check_signature=signed.check_head if signed else None,
            find_signer=signed.find_signer if signed else None,
            probes=self._probe_paths,
            read_error=refusal_for,
            operators=lambda: server.operators,
            on_refusal=Refusals(runtime.history).note,
        )
        if signed is not None:
            signed.admit = self.stack.auth.roster.admit
        self.lifecycle = AppLifecycle(self.stack, runtime, mcp, self._observer, options)
        probes = self._probes(metrics)
        self._probe_paths.update(probes)
        endpoints = mcp.routes | a2a.routes | discovery.routes | probes
        self.routes.extend(AgentRoute(path, endpoint) for path, endpoint in endpoints.items())

    def mounted_at(self, prefix: str) -> list[BaseRoute]:
        """Routes for an outer app: this one below `prefix`, and its documents at the root."""
        mount = Mount(prefix, self)
        paths = [path for path in self._own_routes() if path.startswith("/.well-known/")]
        if self.options.oauth_enabled:
            paths += [WELL_KNOWN, *(WELL_KNOWN + mount.path + endpoint for endpoint in ENDPOINTS)]
        return [*(Route(path, AsIfMounted(self, mount.path)) for path in paths), mount]

    async def close(self) -> None:
        """What the end of the lifespan does."""
        await self.lifecycle.close()

    def build_middleware_stack(self) -> ASGIApp:
        """Starlette's error pages are left out: the stack words every failure, with its headers."""
        if self.exception_handlers.keys() & {500, Exception}:
            raise ConfigError(
                "The agent words every unhandled error itself: register your exception handler "
                "for a narrower class than Exception, and not for 500"
            )
        self._endpoints.update(self._own_routes())
        self._probe_paths.intersection_update(self._endpoints)
        if any(is_console(getattr(route, "path", "")) for route in self.routes):
            self.stack.serves_console = False  # The path is the user's own.
        app: ASGIApp = self.lifecycle
        for layer, args, kwargs in reversed(self.user_middleware):
            app = layer(app, *args, **kwargs)
        return app

    def _own_routes(self) -> dict[str, ASGIApp]:
        """Those that the user has left in `routes`."""
        return {route.path: route.app for route in self.routes if isinstance(route, AgentRoute)}

    def _probes(self, metrics: Metrics | None) -> dict[str, ASGIApp]:
        ready = Readiness(self.runtime.store, self.runtime.start, lambda: self.lifecycle.stopping)
        probes = {"/health": document(health), "/ready": document(ready)}
        if metrics is not None:
            token, token_file = self.options.metrics_token, self.stack.token_file
            if token is None and token_file is not None:
                token = generated_token(token_file)
            scrape = Scrape(metrics, GaugeReader(self.runtime), token, self._observer.flush)
            probes["/metrics"] = page(scrape, METRICS_TYPE)
        return probes

    def _render_refusal(self, refusal: Refusal) -> bytes:
        self._observer.count_refusal(refusal.status, refusal.reason)
        return render_refusal(refusal)

    @cached_property
    def console(self) -> "Console":
        from adcp_http.console.app import Console  # brings Jinja2, once there is an operator

        return Console(self.server, self.options.rate_limit_ipv6_prefix)

    async def _other_routes(self, scope: Scope, receive: Receive, send: Send) -> None:
        if OPERATOR in scope:
            return await self.console(scope, receive, send)
        routes = ExceptionMiddleware(UserRoutes(self.router), self.exception_handlers)
        return await routes(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Starts and stops the agent. For an outer app: `Starlette(lifespan=agent.lifespan)`."""
        try:
            self.runtime.owner.serving = self.lifecycle.told_of_end = True
            if not self.options.serverless:  # where a lifespan may come with every request
                await refuse_unfit(self.runtime.store)
                await self.stack.auth.check_store()
            await self.runtime.start()
            self.lifecycle.start()
            yield
        finally:
            await self.close()


def build_stack(
    app: ASGIApp,
    options: SecurityOptions,
    *,
    store: Store,
    render_refusal: Callable[[Refusal], bytes],
    authenticate: Authenticate | None = None,
    serverless: bool = False,
    bind_host: str = "127.0.0.1",
    check_signature: CheckSignature | None = None,
    find_signer: FindSigner | None = None,
    probes: Container[str] = ("/health", "/ready", "/metrics"),
    read_error: Callable[[Exception], Refusal | None] = lambda error: None,
    on_refusal: OnRefusal | None = None,
    operators: Callable[[], SignIns] | None = None,
) -> MiddlewareStack:
    """The middleware around `app`, in its order.

    `probes` are asked by machines that know only an address, so they pass any Host, with no
    count, caller or body.
    """
    signed, origins = check_signature is not None, options.cors_origin
    sources = AuthSources(
        options,
        authenticate,
        store,
        serverless=serverless,
        signatures_count=signed,
        find_signer=find_signer,
    )
    counts = None if serverless else SharedCounts(store)

    proxy = Middleware(Proxy, Trust(options.trust_proxy), serverless=serverless)
    headers = Middleware(
        SecurityHeaders,
        policy=options.helmet_csp,
        framing=options.helmet_frame_options,
        hsts_seconds=options.helmet_hsts_max_age if options.helmet_hsts else None,
    )
    hosts = Middleware(
        HostAndOrigin, options.allowed_hosts, origins, bind_host=bind_host, serverless=serverless
    )
    cors = Middleware(Cors, origins, credentials=options.cors_credentials) if origins else None
    limiter = Middleware(RateLimit, options, counts, sources.has_own_limit)
    rate_limit = limiter if options.rate_limit_max else None
    metadata = Middleware(ResourceMetadata, options) if options.oauth_enabled else None
    auth = Middleware(NoAuth) if options.auth == "none" else Middleware(Auth, options, sources)
    body = Middleware(BodyLimit, options, check_signature)
    # The console knows no buyer, grants no other origin anything, and checks Origin itself.
    hosts_only = Middleware(
        HostAndOrigin, options.allowed_hosts, ["*"], bind_host=bind_host, serverless=serverless
    )
    by_address = Middleware(RateLimit, options, counts) if rate_limit else None
    operator = Middleware(OperatorAuth, operators) if operators else None

    return MiddlewareStack(
        Shares(app, options, signatures_count=signed),
        options,
        for_requests=[proxy, headers, hosts, cors, rate_limit, metadata, auth, body],
        for_websockets=[proxy, Middleware(HandshakeScheme), headers, hosts, rate_limit, auth],
        for_probes=[proxy, headers, cors],
        for_console=[proxy, headers, hosts_only, by_address, operator, body] if operator else [],
        probes=probes,
        auth=sources,
        shared_counts=counts,
        render_refusal=render_refusal,
        read_error=read_error,
        on_refusal=on_refusal,
    )


def _store_for(server: AdcpServer, options: HttpTransportOptions) -> Store:
    store = server.store_under(options)
    dies_with_instance = options.serverless and not store.shared_between_hosts
    return NoStore() if dies_with_instance else store


def _challenges_handshake(
    runtime: McpRuntime, options: HttpTransportOptions, authenticate: Authenticate | None
) -> bool:
    """Some connectors start a login only if their first request gets a 401."""
    if options.auth_challenge_handshake is not None:
        return options.auth_challenge_handshake
    if not options.oauth_enabled or options.auth_tokens or options.signing_enabled or authenticate:
        return False
    return not any(tool.public for name, tool in runtime.tools.items() if name != CAPABILITIES)


def _verifying_signatures(
    app: ASGIApp, runtime: McpRuntime, options: HttpTransportOptions
) -> "SignedRequests | None":
    if not options.signing_enabled:
        return None
    from adcp_http.transports.signed import SignedRequests  # brings cryptography

    release = runtime.get_adcp_version()
    return SignedRequests(
        app, options, store=runtime.store, limits=options, release=release, operations=runtime.tools
    )
