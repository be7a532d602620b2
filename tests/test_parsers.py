"""Whatever text reaches a parser that we wrote is read, or refused with that parser's own error.

The text is a valid sample with pieces cut out and others put in, some of them many times over.
"""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adcp_http import AdcpError, ConfigError, paginate
from adcp_http.core.paging import cursor_at, position_in
from adcp_http.exchange import Refusal
from adcp_http.middleware.hosts import (
    check_secure_url,
    parse_authority,
    parse_host_pattern,
    parse_origin,
)
from adcp_http.middleware.proxy import Trust, parse_address, parse_trust
from adcp_http.outbound.urls import BadUrl, parse_url
from adcp_http.seller import Seller
from adcp_http.signing.message import SignatureError, parse_signature
from adcp_http.store import open_store
from adcp_http.store.backends.urls import hide_password
from adcp_http.transports.mcp.sessions.streams import _read_event_id
from adcp_http.transports.sse import read_accept
from tests.seller.buyer import DISPLAY, GUARANTEED, Buyer, banner

PIECES = [*'"\\()[]:;,=@/?#%&.*-_~+ \t\n\x0009aZßİ²٣\xa0\u2028', "://", "::", "xn--", "%00", "%ff"]
SIGNED = {
    b"signature-input": b'sig1=("@method" "content-type" "content-digest");created=1;expires=2;'
    b'nonce="AAAAAAAAAAAAAAAAAAAAAA";keyid="k";alg="ed25519";tag="t"',
    b"signature": b"sig1=:AAAA:",
    b"content-digest": b"sha-256=:AAAA:",
    b"content-type": b'application/json; charset="utf-8"',
}


def as_header(text):
    return text.encode("latin-1", "replace")


def signature_with(name):
    def parse(text):
        for legacy in (False, True):
            with suppress(SignatureError):
                signature = parse_signature(SIGNED | {name: as_header(text)}, legacy=legacy)
                assert (signature.params + signature.keyid + signature.tag).isprintable()

    return parse, [SIGNED[name].decode()]


def forwarded_for(text):
    for setting in ("2", "loopback, 10.0.0.0/8"):
        client = Trust(setting).client("127.0.0.1", as_header(text).decode("latin-1"))
        assert str(parse_address(client)) == client


def trust_setting(text):
    with suppress(ValueError):
        assert all(network.prefixlen for network in parse_trust(text).networks)


def accept(text):
    wanted = read_accept(as_header(text))
    assert wanted.sse or not wanted.names_sse


def host(text):
    if authority := parse_authority(text):
        assert parse_authority(str(authority)) == authority
    for parse in (parse_host_pattern, parse_origin):
        if spelling := parse(text):
            assert parse(spelling) == spelling and spelling.isascii()
    with suppress(ValueError):
        assert check_secure_url(text).isascii()


def url(text):
    with suppress(BadUrl):
        parsed = parse_url(text)
        assert parsed.canonical.isascii() and parsed.canonical.isprintable()
        assert parse_url(parsed.canonical).origin == parsed.origin


def event_id(text):
    with suppress(Refusal):
        assert ".".join(_read_event_id(text)) == text.strip()


def cursor(text):
    for sent in (text, cursor_at(text)):
        with suppress(AdcpError):
            assert position_in(sent).isprintable()
            assert len(paginate(range(9), limit=2, cursor=sent)) <= 2


def store_url(text):
    """Opening a store connects to nothing."""
    hide_password(text)
    with suppress(ConfigError):
        repr(open_store(text))


PARSERS = {
    **{name.decode(): signature_with(name) for name in SIGNED},
    "x-forwarded-for": (forwarded_for, ["203.0.113.9:443, [2001:db8::1]:80, ::ffff:10.0.0.1%e0"]),
    "trust_proxy": (trust_setting, ["loopback, 10.0.0.0/8, ::ffff:10.0.0.0/104, lb.example", "2"]),
    "host": (host, ["a.example:80", "[::1]:80", "*.bücher.example", "https://a.example:443/"]),
    "url": (url, ["https://u@bücher.example:8443/a/../%7e?q#f", "http://[::1]/"]),
    "accept": (accept, ["text/*;q=0.0, application/json"]),
    "last-event-id": (event_id, ["0.12", "0123456789abcdef.3"]),
    "cursor": (cursor, ["4", cursor_at("4")]),
    "store": (
        store_url,
        [
            "sqlite:///~/adcp.db?namespace=a",
            "sqlite:///~no-such-user/adcp.db",
            "rediss://u:pw@localhost:6379/0?db=1&namespace=a&ssl_cert_reqs=none",
            "postgresql://u:pw@localhost:5432,[::1]/db?dangerously_ignore=fsync&connect_timeout=9",
        ],
    ),
}


@st.composite
def mangled(draw, samples):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 0, 1, 2, 8, len(text)]))
        piece = draw(
            st.lists(st.sampled_from(PIECES), max_size=3).map("".join) | st.text(max_size=2)
        )
        text = text[:start] + piece * draw(st.sampled_from([1, 1, 1, 70, 5000])) + text[end:]
    return text


@pytest.mark.parametrize("examples", [20, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PARSERS)
def test_mangled_text_is_read_or_refused(name, examples):
    parse, samples = PARSERS[name]
    settings(max_examples=examples)(given(mangled(samples))(lambda text: parse(text)))()


@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("tool", ["list_tasks", "list_creatives", "get_media_buys", "get_products"])
def test_a_mangled_cursor_gives_a_page_or_names_the_field(tool, examples):
    async def stock():
        for id in "abc":
            await buyer.buy(GUARANTEED)
            await buyer.buy(DISPLAY | {"creatives": [banner(id)]})

    def page(**pagination):
        request = {"buying_mode": "wholesale"} if tool == "get_products" else {}
        if tool == "get_media_buys":
            request["status_filter"] = ["pending_creatives", "active"]
        return loop.run(buyer.send(tool, pagination={"max_results": 1} | pagination, **request))

    buyer = Buyer(Seller(store="memory://"))
    with asyncio.Runner() as loop:
        loop.run(stock())
        position = position_in(page()["pagination"]["cursor"])

        @settings(max_examples=examples)
        @given(mangled([position]))
        def check(text):
            reply = page(cursor=cursor_at(text))
            assert "pagination" in reply or reply["adcp_error"]["field"] == "pagination.cursor"

        check()
        loop.run(buyer.seller.close())
