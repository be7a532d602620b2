import pytest

from tests.support.stack import call, make_stack

PAGE = "http://localhost:6274"


def names(value):
    return {name.strip().lower() for name in value.split(",")}


def preflight(stack, origin=PAGE, asked="mcp-param-region,x-adcp-auth"):
    headers = {"access-control-request-method": "DELETE", "access-control-request-headers": asked}
    return call(stack, "/private", {"origin": origin, **headers}, method="OPTIONS")


async def test_cors_is_off_by_default():
    reply = await call(make_stack(), headers={"origin": "http://localhost"})
    assert reply.status == 200
    assert not [name for name in reply.headers if name.startswith(("access-control", "vary"))]


async def test_a_preflight_needs_no_token_and_is_not_counted():
    stack = make_stack(cors_origin=PAGE, rate_limit_max=1)
    for _ in range(3):
        reply = await preflight(stack)
        assert reply.status == 204
    assert "delete" in names(reply.headers["access-control-allow-methods"])
    assert names(reply.headers["access-control-allow-headers"]) >= {
        "authorization", "mcp-protocol-version", "mcp-session-id", "last-event-id",
        "mcp-param-region", "x-adcp-auth",
    }  # fmt: skip
    assert (await call(stack)).status == 200


async def test_a_foreign_preflight_is_refused():
    reply = await preflight(make_stack(cors_origin=PAGE), "http://localhost:1")
    assert (reply.status, reply.headers.get("access-control-allow-origin")) == (403, None)


async def test_a_page_can_read_the_headers_that_mcp_needs():
    reply = await call(make_stack(cors_origin=PAGE), headers={"origin": PAGE})
    assert names(reply.headers["access-control-expose-headers"]) >= {
        "mcp-session-id", "www-authenticate", "retry-after", "ratelimit-remaining",
        "a2a-extensions",
    }  # fmt: skip
    assert "access-control-allow-credentials" not in reply.headers


async def test_credentials():
    reply = await preflight(make_stack(cors_origin=PAGE, cors_credentials=True))
    assert reply.headers["access-control-allow-credentials"] == "true"


async def test_a_star_is_sent_as_a_star():
    reply = await call(make_stack(cors_origin="*"), headers={"origin": PAGE})
    assert reply.headers["access-control-allow-origin"] == "*"


async def test_a_reply_to_no_origin_varies_too():
    assert (await call(make_stack(cors_origin=PAGE))).headers["vary"] == "Origin"


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("https://App.Example.com/", "https://app.example.com"),
        ("HTTPS://app.example.com:443", "https://app.example.com"),
        (" http://app.example.com:80/ ", "http://app.example.com"),
        ("http://[0:0::1]:3000", "http://[::1]:3000"),
        ("https://bücher.example", "https://xn--bcher-kva.example"),
        ("chrome-extension://abcdef", "chrome-extension://abcdef"),
    ],
)
async def test_origins_match_as_people_type_them(typed, sent):
    reply = await call(make_stack(cors_origin=[typed]), headers={"origin": sent})
    assert reply.headers["access-control-allow-origin"] == sent
