"""Merges a Content Security Policy into Helmet's default, directive by directive."""

import re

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
