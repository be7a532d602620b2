import json
import socket
import threading
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from adcp_http.middleware import proxy as addresses
from adcp_http.middleware.proxy import AS_RECEIVED, Trust
from adcp_http.settings import ConfigError
from tests.support.programs import ROOT, missing
from tests.support.stack import call, make_stack

# Where docs/security.md says that we part from Express: its answer, then ours.
SAFER = {
    "::ffff:203.0.113.7": "203.0.113.7",
    "::ffff:198.51.100.9": "198.51.100.9",
    "203.0.113.7:51234": "203.0.113.7",
    "[2001:db8::7]:51234": "2001:db8::7",
    "10.0.0.2:8080": "10.0.0.2",
    "unknown": "127.0.0.1",
    "HTTPS": "https",
}
header_text = st.text(st.characters(max_codepoint=255)) | st.lists(
    st.sampled_from(["127.0.0.1", "10.0.0.1", "::1", ",", " ", "[", "]", ":", "80", "%", '"'])
).map("".join)


class Connection(SimpleNamespace):
    """Has the shape of uvicorn's request cycle, whose `receive` leads to the socket."""

    async def receive(self):
        return {"type": "http.request"}


def under_uvicorn(stack, *, socket_visible):
    async def app(scope, receive, send):
        transport = SimpleNamespace(get_extra_info={"peername": scope["client"]}.get)
        receive = Connection(transport=transport).receive if socket_visible else receive
        await ProxyHeadersMiddleware(stack, ["127.0.0.1", "::1"])(scope, receive, send)

    return app


@pytest.mark.parametrize("rewritten", [False, True], ids=["plain", "under uvicorn"])
async def test_every_case_gets_the_answer_of_express_or_a_safer_one(rewritten):
    path = ROOT.parent / "shared" / "trust-proxy-cases.json"
    if not path.exists():
        missing(f"{path.name} is not beside the checkout")
    cases = json.loads(path.read_text())["cases"]
    assert len(cases) == 65
    for case in cases:
        stack = make_stack(trust_proxy=case["trust_proxy"], allowed_hosts="*")
        app = under_uvicorn(stack, socket_visible=True) if rewritten else stack
        reply = await call(app, headers=case["headers"], peer=case["peer"])
        expected = [
            SAFER.get(case["expect"][n], case["expect"][n]) for n in ("ip", "protocol", "host")
        ]
        assert [reply["ip"], reply["scheme"], reply["host"]] == expected, case


@pytest.mark.parametrize(
    ("forwarded_for", "ip"),
    [
        ("127.0.0.2:5000", "127.0.0.2"),
        ("[::1]:5000", "::1"),
        ("127.0.0.1", "127.0.0.1"),
        ("", "127.0.0.1"),
        ("2001:DB8:0::7%anything", "2001:db8::7"),
        ("192.0.2.1, <script>", "127.0.0.1"),
        ("192.0.2.1, " + "1" * 1000, "127.0.0.1"),
    ],
    ids=lambda value: value[:24],
)
async def test_the_client_is_always_a_bare_address(forwarded_for, ip):
    stack = make_stack(trust_proxy="127.0.0.1")
    assert (await call(stack, headers={"x-forwarded-for": forwarded_for}))["ip"] == ip


async def test_repeated_lines_form_one_chain():
    lines = [("x-forwarded-for", "192.0.2.66"), ("x-forwarded-for", "192.0.2.1, 127.0.0.2")]
    assert (await call(make_stack(trust_proxy="loopback"), headers=lines))["ip"] == "192.0.2.1"


async def test_a_unix_socket_is_loopback_and_a_missing_peer_is_nobody():
    stack, headers = make_stack(trust_proxy="loopback"), {"x-forwarded-for": "192.0.2.1"}
    local = await call(stack, headers=headers, client=None, server=("/run/agent.sock", None))
    assert local["ip"] == "192.0.2.1"
    assert (await call(stack, headers=headers, client=None))["ip"] == "unknown"
    assert (await call(stack, client=None))["ip"] == "unknown"


async def test_an_untrusted_peer_is_ignored_with_one_warning(caplog):
    stack = make_stack()
    for _ in range(3):
        assert (await call(stack, headers={"x-forwarded-for": "192.0.2.1"}))["ip"] == "127.0.0.1"
    assert caplog.text.count("MCP_TRUST_PROXY") == 1


@pytest.mark.parametrize(
    ("scope", "ip", "warnings"),
    [
        ({"peer": "10.0.0.1"}, "10.0.0.1", 1),
        ({"client": None}, "unknown", 1),
        ({"peer": "192.0.2.1"}, "192.0.2.1", 0),
        ({"peer": "192.0.2.7", "aws.event": {}}, "192.0.2.7", 0),
    ],
    ids=["the host's proxy", "no client", "an adapter applied it", "Lambda"],
)
async def test_a_serverless_host_warns_if_its_clients_share_an_address(caplog, scope, ip, warnings):
    stack = make_stack(serverless=True)
    for _ in range(2):
        assert (await call(stack, headers={"x-forwarded-for": "192.0.2.1"}, **scope))["ip"] == ip
    assert caplog.text.count("MCP_TRUST_PROXY") == warnings


async def test_no_client_chooses_its_address_under_uvicorn_in_serverless_mode():
    app = under_uvicorn(make_stack(serverless=True), socket_visible=True)
    reply = await call(app, headers={"x-forwarded-for": "192.0.2.66", "x-forwarded-proto": "https"})
    assert (reply["ip"], reply["scheme"]) == ("127.0.0.1", "http")


@pytest.mark.parametrize(
    ("trust_proxy", "peer", "forwarded_for", "ip", "scheme"),
    [
        (None, "127.0.0.1", "192.0.2.66", "127.0.0.1", "http"),
        (None, "127.0.0.1", "192.0.2.66:5555", "unknown", "http"),
        (None, "127.0.0.1", "[2001:db8::7]:5555", "unknown", "http"),
        ("loopback", "127.0.0.1", "192.0.2.66, 192.0.2.1", "192.0.2.1", "https"),
        ("loopback", "192.0.2.1", "192.0.2.66, 192.0.2.1", "192.0.2.1", "http"),
        ("loopback", "192.0.2.1", "192.0.2.1:50000, 192.0.2.66", "unknown", "http"),
    ],
)
async def test_no_client_chooses_its_address_when_middleware_hides_the_socket(
    trust_proxy, peer, forwarded_for, ip, scheme
):
    app = under_uvicorn(make_stack(trust_proxy=trust_proxy), socket_visible=False)
    headers = {"x-forwarded-for": forwarded_for, "x-forwarded-proto": "https"}
    reply = await call(app, headers=headers, peer=peer)
    assert (reply["ip"], reply["scheme"]) == (ip, scheme)


async def test_a_launcher_that_rewrites_nothing_is_taken_at_its_word():
    stack = make_stack(trust_proxy="loopback")

    async def launched(scope, receive, send):
        await stack(scope | {AS_RECEIVED: True}, receive, send)

    headers = {"x-forwarded-for": "203.0.113.7, 198.51.100.9:1", "x-forwarded-proto": "https"}
    reply = await call(launched, headers=headers, peer="198.51.100.9")
    assert (reply["ip"], reply["scheme"]) == ("198.51.100.9", "http")


async def test_a_host_name_is_resolved_once_to_all_its_addresses(monkeypatch):
    asked = []

    def resolver(name, *_, **__):
        asked.append(name)
        return [(0, 0, 0, "", (ip, 0)) for ip in ("192.0.2.8", "2001:db8::8")]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    stack = make_stack(trust_proxy="Proxy.Example, loopback")
    for peer, ip in [("192.0.2.8", "192.0.2.1"), ("2001:db8::8", "192.0.2.1"), ("192.0.2.9",) * 2]:
        assert (await call(stack, headers={"x-forwarded-for": "192.0.2.1"}, peer=peer))["ip"] == ip
    assert asked == ["proxy.example"]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_host_name_that_does_not_resolve_stops_start_up(monkeypatch, hangs):
    release = threading.Event()

    def resolver(*_, **__):
        release.wait(60 if hangs else 0)
        raise socket.gaierror("Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    monkeypatch.setattr(addresses, "LOOKUP_SECONDS", 0.05)
    with pytest.raises(ConfigError, match=r"loopbak.*MCP_TRUST_PROXY.*loopback"):
        make_stack(trust_proxy="loopbak")
    release.set()


@given(st.sampled_from(["1", "loopback", "127.0.0.1, 10.0.0.0/8"]), header_text)
def test_nothing_that_a_client_prepends_changes_its_address(setting, forged):
    assert Trust(setting).client("127.0.0.1", f"{forged}, 192.0.2.1") == "192.0.2.1"


@given(st.sampled_from(["1", "3", "loopback"]), header_text)
def test_any_chain_gives_an_address(setting, chain):
    client = Trust(setting).client("127.0.0.1", chain)
    assert str(ip_address(client)) == client


HEADERS = [
    "host", "origin", "authorization", "x-adcp-auth", "content-length", "x-forwarded-for",
    "x-forwarded-proto", "x-forwarded-host", "access-control-request-method",
    "access-control-request-headers",
]  # fmt: skip


@pytest.fixture(scope="module")
def lenient_stack():
    return make_stack(trust_proxy="1", cors_origin="*", allowed_hosts="*")


@given(st.lists(st.tuples(st.sampled_from(HEADERS), header_text)), st.text())
async def test_no_header_makes_the_stack_fail_or_reaches_a_reply_raw(lenient_stack, lines, prefix):
    reply = await call(lenient_stack, "/private", lines, method="OPTIONS", root_path=prefix)
    assert reply.status < 500
    assert all(value.isascii() and value.isprintable() for value in reply.headers.values())
