from urllib.parse import urljoin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http.outbound.urls import BadUrl, parse_url


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("HTTPS://Shop.TEST:443", "https://shop.test/"),
        ("http://shop.test:443/a", "http://shop.test:443/a"),
        ("https://me:pw@shop.test./a/./b/../c//d#top", "https://shop.test/a/c//d"),
        ("https://shop.test/%7e%2f%c3%a9?b=%7e&a=1+2", "https://shop.test/~%2F%C3%A9?b=%7e&a=1+2"),
        ("https://Straße.test/é x?", "https://xn--strae-oqa.test/%C3%A9%20x?"),
        ("https://[2001:DB8::A]:8443?x", "https://[2001:db8::a]:8443/?x"),
    ],
)
def test_a_url_has_one_canonical_spelling(written, canonical):
    assert parse_url(written).canonical == canonical


@pytest.mark.parametrize(
    "written",
    [
        *("", "shop.test/a", "ftp://shop.test/", "https://", "https://a..test/", "https://a b/"),
        *("https://a.test:0/", "https://a.test:65536/", "https://a.test:x/", "https://[1.2.3.4]/"),
        *("https://a.test\\@b.test/", "https://a@b@c.test/", "https://a.test/\r\nX: 1"),
        *("https://%61.test/", "https://[::1%25lo]/", "https://a.test/\ud800", "httpſ://a.test/"),  # noqa: RUF001
    ],
)
def test_an_ambiguous_url_is_refused(written):
    with pytest.raises(BadUrl):
        parse_url(written)


@given(st.lists(st.sampled_from(["a", "b.c", ".", "..", "...", ".d"]), max_size=8))
def test_dot_segments_go_as_the_standard_library_removes_them(segments):
    path = "/" + "/".join(segments)
    assert parse_url(f"https://a.test{path}").canonical == urljoin("https://a.test/", path)


@given(st.text(st.sampled_from("a1.:/?#@[]%\\ é\n"), max_size=20))
def test_whatever_is_accepted_is_plain_ascii_on_the_wire(rest):
    try:
        url = parse_url(f"https://{rest}")
    except BadUrl:
        return
    wire = url.origin + url.target
    assert wire.isascii() and wire.isprintable() and " " not in wire
    assert parse_url(wire).canonical == url.canonical
