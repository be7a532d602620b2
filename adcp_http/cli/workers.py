"""Runs an app under uvicorn, in one process or several."""

import asyncio
import logging
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Awaitable
from functools import partial
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn import Config, Server
from uvicorn.config import STARTUP_FAILURE

from adcp_http.applications import AdcpApp
from adcp_http.cli.common import Failure, with_store
from adcp_http.cli.http_protocol import TimeoutProtocol
from adcp_http.core.operators import Operators
from adcp_http.loading import load_app
from adcp_http.middleware.proxy import AS_RECEIVED
from adcp_http.operations.probes import refuse_unfit
from adcp_http.options import HttpTransportOptions
from adcp_http.settings import ConfigError

_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def banner(app: AdcpApp, host: str, port: int, *, store_is_new: bool, has_operator: bool) -> str:
    name = _REACHED_AT.get(host, host).strip("[]")
    url = f"http://[{name}]:{port}/mcp" if ":" in name else f"http://{name}:{port}/mcp"
    everywhere = ", on every interface" if host in _REACHED_AT else ""
    lines = [f"Serving {app.server.name} {app.server.version} at {url}{everywhere}"]
    if store_is_new:
        lines.append(f"Made a new, empty store: {app.runtime.store}")
    else:
        lines.append(f"The store is {app.runtime.store}")
    console = url.removesuffix("/mcp") + "/console"
    if has_operator:
        lines.append(f"The console is at {console}")
    else:
        named = ["--server", app.options.server] if app.options.server else []
        adding = shlex.join([*_program(), "operators", "add", "NAME", *named])
        lines.append(f"To open the console at {console}, add an operator: {adding}")
    token_file, is_open = app.stack.token_file, app.options.auth == "none"
    call = ["get_adcp_capabilities"]
    if "get_products" in app.runtime.tools and (token_file or is_open):
        call = ["get_products", '{"buying_mode": "brief", "brief": "video"}']
    if token_file:
        lines.append(f"No auth is set up, so the bearer token is in {token_file}")
        call += ["--token-file", str(token_file)]
    elif is_open:
        lines.append("MCP_AUTH is none: every tool is open to everyone")
    return "\n".join([*lines, "Try it:", f"  {shlex.join([*_program(), 'call', url, *call])}"])


def _program() -> list[str]:
    """How to run us from another terminal, where no virtual environment may be active."""
    script = shutil.which("adcp-http", path=Path(sys.executable).parent)
    return [script] if script else [sys.executable, "-m", "adcp_http"]


KEEP_ALIVE_SECONDS = 75
"""Above a load balancer's usual 60, so that it never sends on a connection that we are closing."""


def serve(options: HttpTransportOptions, *, workers: int, reload: bool, note: str = "") -> int:
    # An app that the user's module builds, and every worker, read their options afresh.
    for name, variable in ("server", "MCP_SERVER"), ("host", "MCP_BIND_HOST"), ("port", "MCP_PORT"):
        if options.origin_of(name) in ("the command line", "PORT"):
            os.environ[variable] = str(getattr(options, name))
    app = _prepared(load_app(options))
    if workers > 1 and not (app.runtime.store.persistent or app.options.serverless):
        raise ConfigError("Workers cannot share memory://: change MCP_STORE_URL, or run one worker")
    store_id, store_is_new, has_operator = asyncio.run(
        with_store(app.runtime.store, _try_store(app))
    )
    host, port = (
        getattr(options if options.origin_of(name) == "the command line" else app.options, name)
        for name in ("host", "port")
    )
    protocol: Any = partial(TimeoutProtocol, patience=app.options.slow_client_seconds)
    factory = partial(worker_app, store_id) if workers > 1 else lambda: _launched(app)
    config = Config(
        f"{__name__}:worker_app" if reload else factory,
        factory=True,
        interface="asgi3",
        workers=workers,
        reload=reload,
        reload_includes=["*.toml"] if reload else None,
        http=protocol,
        ws="none",
        lifespan="on",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_level="warning",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_lame_duck=app.options.shutdown_delay_seconds,
        timeout_graceful_shutdown=int(app.options.shutdown_grace_seconds) + 2,
    )
    with _listen(host, port) as listener:
        text = banner(app, host, port, store_is_new=store_is_new, has_operator=has_operator)
        print(text + note, file=sys.stderr)
        return _run(config, listener)


async def _try_store(app: AdcpApp) -> tuple[str | None, bool, bool]:
    """Its identity, whether it was made just now, and whether it has an operator."""
    store = app.runtime.store
    identity = await refuse_unfit(store)
    await app.stack.auth.check_store()
    return identity.id if identity else None, store.is_new, await Operators(store).exist()


def worker_app(store_id: str | None = None) -> ASGIApp:
    """With `store_id`, a worker that replaces another cannot start on a store made since."""
    try:
        app = _prepared(load_app(HttpTransportOptions()))
        app.runtime.owner.store_id = app.options.store_id or store_id
        return _launched(app)
    except ConfigError as error:
        print(f"adcp-http: {error}", file=sys.stderr)
        raise SystemExit(STARTUP_FAILURE) from None


def _launched(app: AdcpApp) -> ASGIApp:
    def launched(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[AS_RECEIVED] = True  # since `proxy_headers` is off
        return app(scope, receive, send)

    return launched


def _prepared(app: AdcpApp) -> AdcpApp:
    app.lifecycle.token_announced = True  # by the banner
    if not (log := logging.getLogger("adcp_http")).hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        log.addHandler(handler)
    return app


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host.strip("[]"), port), family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise Failure(
            f"Cannot listen on {host} port {port}: {cause}. Give another --port or --host"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _run(config: Config, listener: socket.socket) -> int:
    if not config.reload and config.workers == 1:
        Server(config).run([listener])
        return 0
    from uvicorn.supervisors import ChangeReload, Multiprocess

    class Workers(Multiprocess):
        def join_all(self) -> None:
            # While we hold it, new connections would queue for workers that take no more.
            listener.close()
            super().join_all()

    if config.reload:
        ChangeReload(config, Server(config).run, [listener]).run()
        return 0
    logging.getLogger("uvicorn.error").setLevel(logging.INFO)  # says when a worker has died
    workers = Workers(config, [listener])
    workers.run()
    return int(any(process.exitcode == STARTUP_FAILURE for process in workers.processes))
