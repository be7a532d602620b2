"""Helmet's reply headers, computed once, with the user's Content Security Policy merged in."""

import re
from collections.abc import Awaitable

import secure
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Header
from adcp_http.settings import nearest

HELMET = {
    "default-src": "'self'",
    "base-uri": "'self'",
    "font-src": "'self' https: data:",
    "form-action": "'self'",
    "frame-ancestors": "'self'",
    "img-src": "'self' data:",
    "object-src": "'none'",
    "script-src": "'self'",
    "script-src-attr": "'none'",
    "style-src": "'self' https: 'unsafe-inline'",
    "upgrade-insecure-requests": "",
}
DIRECTIVES = {
    *HELMET, "block-all-mixed-content", "child-src", "connect-src", "fenced-frame-src",
    "frame-src", "manifest-src", "media-src", "report-to", "report-uri",
    "require-trusted-types-for", "sandbox", "script-src-elem", "style-src-attr", "style-src-elem",
    "trusted-types", "webrtc", "worker-src",
}  # fmt: skip

_KEYWORD = re.compile(
    r"self|none|strict-dynamic|report-sample|(wasm-)?unsafe-[a-z]+|(nonce|sha256|sha384|sha512)-.+"
)
_SOURCE = re.compile(r"[!-+\--~]+")  # visible ASCII; a comma would start a second policy


def merge_policy(custom: str | None) -> str:
    """Raises ValueError for a policy that a browser would misread."""
    chosen: dict[str, str] = {}
    for written, *sources in filter(None, map(str.split, (custom or "").split(";"))):
        name = written.lower()
        if name not in DIRECTIVES:
            hint = f"did you mean {meant}?" if (meant := nearest(name, DIRECTIVES)) else ""
            hint = hint or "write a policy such as \"default-src 'self'\", or false"
            raise ValueError(f"unknown directive {written!r}: {hint}")
        if name in chosen:
            raise ValueError(f"{name} appears twice: keep one")
        for source in sources:
            if not _SOURCE.fullmatch(source):
                raise ValueError(f"{source!r} in {name} must be plain ASCII with no comma")
            if _KEYWORD.fullmatch(source.lower()):
                raise ValueError(f"{source} in {name} needs quotes: '{source}'")
        chosen[name] = " ".join(sources)
    return ";".join(f"{name} {sources}".strip() for name, sources in (HELMET | chosen).items())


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
