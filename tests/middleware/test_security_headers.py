import pytest

from tests.support.stack import call, make_stack

CSP = (
    "default-src 'self';base-uri 'self';font-src 'self' https: data:;form-action 'self';"
    "frame-ancestors 'self';img-src 'self' data:;object-src 'none';script-src 'self';"
    "script-src-attr 'none';style-src 'self' https: 'unsafe-inline';upgrade-insecure-requests"
)
DEFAULTS = {
    "content-security-policy": CSP,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "origin-agent-cluster": "?1",
    "referrer-policy": "strict-origin-when-cross-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "x-download-options": "noopen",
    "x-frame-options": "DENY",
    "x-permitted-cross-domain-policies": "none",
    "x-xss-protection": "0",
}
MERGED = CSP.replace("script-src 'self'", "script-src 'none'") + ";connect-src https: wss:"
HSTS = "strict-transport-security"


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, {}),
        ({"helmet_hsts": True}, {HSTS: "max-age=15552000; includeSubDomains"}),
        ({"helmet_hsts": True, "helmet_hsts_max_age": 0}, {HSTS: "max-age=0; includeSubDomains"}),
        ({"helmet_frame_options": "sameorigin"}, {"x-frame-options": "SAMEORIGIN"}),
        ({"helmet_frame_options": "false"}, {"x-frame-options": None}),
        ({"helmet_frame_options": False}, {"x-frame-options": None}),
        ({"helmet_csp": "false"}, {"content-security-policy": None}),
        ({"helmet_csp": False}, {"content-security-policy": None}),
        (
            {"helmet_csp": "connect-src https:\r\n  wss:;\nScript-Src 'none';"},
            {"content-security-policy": MERGED},
        ),
    ],
)
async def test_headers(settings, changes):
    headers = dict((await call(make_stack(rate_limit_max=0, **settings))).headers)
    del headers["content-type"], headers["content-length"]
    assert headers == {name: value for name, value in (DEFAULTS | changes).items() if value}
