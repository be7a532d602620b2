"""What the console tells a browser to allow, and what it believes of one."""

from typing import Any

from starlette.responses import Response

from adcp_http.console.visit import Visit
from adcp_http.core.operators import SIGN_IN_SECONDS
from adcp_http.exchange import Exchange
from adcp_http.middleware.hosts import parse_origin

_POLICY = "content-security-policy"
_HEADERS = {
    _POLICY: (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "frame-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",  # With none at all, a form's Origin would be null.
    "cache-control": "no-store",
}
# Without allow-same-origin it has an origin of its own, even if it is opened outside its frame.
_PREVIEW_HEADERS = {
    _POLICY: (
        "sandbox allow-scripts; default-src https: data: blob: 'unsafe-inline' 'unsafe-eval'; "
        "object-src 'none'; form-action 'none'; frame-ancestors 'self'; base-uri 'none'"
    ),
    "x-frame-options": "SAMEORIGIN",
    "referrer-policy": "no-referrer",
}


def protect(response: Response, exchange: Exchange) -> None:
    """The console's headers take the place of the agent's, which its options may loosen."""
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    exchange.reply_headers = [
        header for header in exchange.reply_headers if header[0].decode() not in _HEADERS
    ]


def sandboxed(response: Response) -> Response:
    response.headers.update(_PREVIEW_HEADERS)
    return response


def is_from_elsewhere(exchange: Exchange, *, posted: bool) -> bool:
    """Another site may link to a page, and do nothing else."""
    headers = exchange.headers
    if site := headers.get("sec-fetch-site"):
        is_link = not posted and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not is_link
    # Over plain HTTP a browser sends only Origin. A proxy may leave the scheme unsaid.
    own = [parse_origin(f"{scheme}://{exchange.host}") for scheme in (exchange.scheme, "https")]
    return "origin" in headers and headers["origin"] not in own


def set_cookie(response: Response, visit: Visit[Any], name: str, value: str | None) -> Response:
    """None deletes it. It is Lax, so that a link in an email opens its page."""
    origin = visit.http.headers.get("origin", "")
    response.set_cookie(
        name,
        value or "",
        max_age=SIGN_IN_SECONDS if value else 0,
        path=visit.url(""),
        secure=visit.http.scheme == "https" or origin.startswith("https:"),
        httponly=True,
        samesite="lax",
    )
    return response
