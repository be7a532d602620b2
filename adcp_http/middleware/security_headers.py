"""Helmet's reply headers, computed once."""

from collections.abc import Awaitable

import secure
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Header
from adcp_http.middleware.csp import merge_policy
from adcp_http.middleware.options import EdgeOptions


class SecurityHeaders:
    def __init__(self, app: ASGIApp, options: EdgeOptions) -> None:
        self.app = app
        self._headers = _headers_for(options)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope[EXCHANGE].reply_headers += self._headers
        return self.app(scope, receive, send)


def _headers_for(options: EdgeOptions) -> list[Header]:
    policy, framing = options.helmet_csp, options.helmet_frame_options
    hsts = secure.StrictTransportSecurity().max_age(options.helmet_hsts_max_age)
    chosen = secure.Secure(
        csp=None if policy == "false" else secure.ContentSecurityPolicy().set(merge_policy(policy)),
        coop=secure.CrossOriginOpenerPolicy().same_origin(),
        corp=secure.CrossOriginResourcePolicy().same_origin(),
        hsts=hsts.include_subdomains() if options.helmet_hsts else None,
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
