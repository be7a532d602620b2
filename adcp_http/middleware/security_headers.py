"""Helmet's reply headers, computed once."""

from collections.abc import Awaitable

import secure
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Header
from adcp_http.middleware.csp import merge_policy


class SecurityHeaders:
    def __init__(
        self, app: ASGIApp, *, policy: str | None, framing: str, hsts_seconds: int | None
    ) -> None:
        """`policy` and `framing` may be "false", and `hsts_seconds` None, to send none."""
        self.app = app
        self._headers = _headers_for(policy, framing, hsts_seconds)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[EXCHANGE].reply_headers += self._headers
        return self.app(scope, receive, send)


def _headers_for(policy: str | None, framing: str, hsts_seconds: int | None) -> list[Header]:
    hsts = secure.StrictTransportSecurity()
    chosen = secure.Secure(
        csp=None if policy == "false" else secure.ContentSecurityPolicy().set(merge_policy(policy)),
        coop=secure.CrossOriginOpenerPolicy().same_origin(),
        corp=secure.CrossOriginResourcePolicy().same_origin(),
        hsts=None if hsts_seconds is None else hsts.max_age(hsts_seconds).include_subdomains(),
        referrer=secure.ReferrerPolicy().strict_origin_when_cross_origin(),
        xcto=secure.XContentTypeOptions().nosniff(),
        xdfc=secure.XDnsPrefetchControl().set("off"),
        xfo=None if framing == "false" else secure.XFrameOptions().set(framing),
        xpcdp=secure.XPermittedCrossDomainPolicies().none(),
        custom=[
            secure.CustomHeader("Origin-Agent-Cluster", "?1"),
            secure.CustomHeader("X-Download-Options", "noopen"),
            secure.CustomHeader("X-XSS-Protection", "0"),
        ],
    )
    return [(name.lower().encode(), value.encode()) for name, value in chosen.header_items()]
