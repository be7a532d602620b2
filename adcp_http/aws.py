"""`adcp_http.aws.handler`: the app on AWS Lambda, behind API Gateway or a function URL."""

import asyncio
import atexit
import logging
import os
import re
from functools import cache
from typing import Any
from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.applications import AdcpApp
from adcp_http.exchange import Refusal, send_json
from adcp_http.json import Json
from adcp_http.loading import load_app
from adcp_http.middleware.auth.metadata import WELL_KNOWN
from adcp_http.options import HttpTransportOptions
from adcp_http.runtime import Runtime
from adcp_http.settings import ConfigError
from adcp_http.transports.jsonrpc import render_refusal

try:
    from mangum import Mangum
except ModuleNotFoundError:
    raise ConfigError("AWS Lambda needs an extra: pip install 'adcp-http[aws]'") from None

log = logging.getLogger(__name__)


def handler(event: Json, context: Any) -> Json:
    """Answers a gateway's request. A scheduled event is for the webhooks and jobs that are due."""
    asyncio.set_event_loop(_loop())
    if event.get("detail-type") == "Scheduled Event":
        return _loop().run_until_complete(_do_what_is_due(_app().runtime))
    # A load balancer's events have no client address but one that the client can write.
    if not {"http", "identity"} & event.get("requestContext", {}).keys():
        raise ValueError("This handler takes API Gateway, function URL and scheduled events only")
    try:
        app: Any = _below_prefix(_app())
    except ConfigError as error:
        log.error("%s", error)
        app = _refusing(error)
    return Mangum(app, lifespan="off")(event, context)


async def _do_what_is_due(runtime: Runtime) -> Json:
    # Webhooks go first as well, since a job may use up the invocation's time.
    counts = await runtime.webhooks.drain()
    if not (jobs := await runtime.jobs.run_due()):
        return counts
    more = await runtime.webhooks.drain()
    return {outcome: count + more[outcome] for outcome, count in counts.items()} | {"jobs": jobs}


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the instance's life, so that the store's connections serve every invocation."""
    return asyncio.new_event_loop()


@cache
def _app() -> AdcpApp:
    # In the environment, so that it also reaches an app that the user's module builds.
    os.environ["MCP_SERVERLESS"] = "true"
    app = load_app(HttpTransportOptions())
    if not app.options.serverless:
        raise ConfigError("This app was built with serverless=False: remove it (MCP_SERVERLESS)")
    if app.stack.auth.needs_stored_buyers:
        _loop().run_until_complete(app.stack.auth.check_store())
    # Lambda itself ends an instance with no warning, but a local run or a test does not.
    atexit.register(lambda: _loop().run_until_complete(app.runtime.leave_lifespan()))
    return app


def _below_prefix(app: AdcpApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        public, prefix = _public_path(scope["aws.event"])
        if (base := app.options.base_path) and not f"{prefix}/".startswith(f"{base}/"):
            public, prefix = base + public.removeprefix(prefix), base  # in the stage's place
        scope.update(path=unquote(public), raw_path=public.encode(), root_path=unquote(prefix))
        await app(scope, receive, send)

    return serve


def _public_path(event: Json) -> tuple[str, str]:
    """The path that the client sent, and the stage or base path at its start."""
    request = event["requestContext"]
    routed: str = event.get("rawPath") or event.get("path") or "/"
    public: str = request.get("path") or routed
    stage = f"/{request.get('stage')}"
    if public.startswith(f"{WELL_KNOWN}{stage}/"):  # RFC 9728's place for an endpoint in a stage
        return public, stage
    if proxied := (event.get("pathParameters") or {}).get("proxy"):
        routed = f"/{proxied}"
    elif "rawPath" in event and routed.startswith(f"{stage}/"):
        routed = routed.removeprefix(stage)
    whole, routed = public.rstrip("/"), routed.rstrip("/")
    return public, whole.removesuffix(routed) if whole.endswith(routed) else ""


def _refusing(error: ConfigError) -> ASGIApp:
    """Names the settings, but leaves their values to the log."""
    settings = ", ".join(dict.fromkeys(re.findall(r"MCP_[A-Z_]+", str(error)))) or "its options"
    problem = f"This agent is not set up: its operator must check {settings}. Its log says more"
    body = render_refusal(Refusal(503, "unavailable", problem))
    return lambda scope, receive, send: send_json(send, 503, body)
