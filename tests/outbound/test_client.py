"""The guard is tested with an injected resolver and transport, so nothing leaves the process."""

import asyncio
import gzip
import socket
import ssl
import threading

import httpx2
import pytest

from adcp_http.outbound.client import OutboundClient, Unreachable, system_resolver
from adcp_http.outbound.guard import Blocked
from adcp_http.outbound.options import OutboundOptions
from tests.support.certificates import self_signed
from tests.support.receiver import Receiver
from tests.support.worker import free_port

PUBLIC, PUBLIC_V6 = "93.184.215.14", "2606:2800:21f::1"
NOT_PUBLIC = [
    *("0.0.0.0", "0.1.2.3", "10.0.0.1", "100.64.0.1", "127.0.0.1", "127.9.9.9", "169.254.1.1"),
    *("172.16.0.1", "172.31.255.255", "192.0.0.9", "192.168.1.1", "198.18.0.1", "224.0.0.1"),
    *("240.0.0.1", "255.255.255.255", "::", "::1", "::10.0.0.1", "::ffff:10.0.0.1"),
    *(f"::ffff:{PUBLIC}", "64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
    *("fc00::1", "fd00::1", "fe80::1", "fec0::1", "ff02::1"),
]


class Network(httpx2.AsyncBaseTransport):
    """Stands in for DNS and for every socket."""

    def __init__(self, *answers, reply=None, **options):
        self.answers, self.lookups, self.requests = list(answers), [], []
        self.reply = reply or (lambda request: httpx2.Response(204))
        self.client = OutboundClient(
            OutboundOptions(**options), resolve=self.resolve, transport=self
        )

    async def resolve(self, name):
        self.lookups.append(name)
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer

    async def handle_async_request(self, request):
        self.requests.append(request)
        return self.reply(request)

    def post(self, url="https://buyer.test/hook"):
        return self.client.post(url, {}, b"{}")


def on_loopback(**options):
    return OutboundClient(OutboundOptions(outbound_loopback_only=True, **options))


@pytest.mark.parametrize("address", NOT_PUBLIC)
async def test_an_address_that_is_not_public_is_never_connected_to(address):
    network = Network([address], [PUBLIC, address])
    literal = f"[{address}]" if ":" in address else address
    for url in ("https://buyer.test/", "https://buyer.test/", f"https://{literal}/"):
        with pytest.raises(Blocked, match="not on the public internet"):
            await network.post(url)
    assert (len(network.lookups), network.requests) == (2, [])


@pytest.mark.parametrize(
    "url",
    [
        "http://buyer.test/",
        "https://LOCALHOST./",
        "https://app.localhost/",
        "https://me:secret@buyer.test/",
        "file:///tmp/x",
        "https://buyer.test/" + "a" * 9000,
    ],
)
async def test_some_urls_are_refused_without_a_look_up(url):
    network = Network()
    with pytest.raises(Blocked) as refusal:
        await network.post(url)
    assert network.lookups == network.requests == []
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("address", [PUBLIC, PUBLIC_V6, "64:ff9b::5db8:d70e"])
async def test_the_connection_goes_to_the_checked_address_under_the_urls_name(address):
    network = Network([address], ["10.0.0.1"])
    await network.post("https://Buyer.test:8443/a/../b?x=1#top")
    [request] = network.requests
    assert (request.url.host, request.url.port) == (address, 8443)
    assert request.headers["host"] == "buyer.test:8443"
    assert request.extensions["sni_hostname"] == "buyer.test"
    assert request.extensions["target"] == b"/a/../b?x=1"
    with pytest.raises(Blocked):
        await network.post()  # The name now points inwards.


async def test_the_next_address_is_tried_when_one_cannot_be_reached():
    def reply(request):
        if request.url.host == PUBLIC_V6:
            raise httpx2.ConnectError("no route")
        return httpx2.Response(204)

    network = Network([PUBLIC_V6, PUBLIC], reply=reply)
    assert (await network.post()).status == 204


@pytest.mark.parametrize("answer", [[], socket.gaierror("no such name")])
async def test_a_name_that_does_not_resolve_may_be_tried_again(answer):
    with pytest.raises(Unreachable):
        await Network(answer).post()


async def test_one_slow_name_server_does_not_hold_up_other_look_ups(monkeypatch):
    release = threading.Event()

    def getaddrinfo(name, port, **_):
        if name == "slow.test":
            release.wait(60)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (PUBLIC, 0))] * 2

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    slow = asyncio.gather(*[system_resolver("slow.test") for _ in range(40)])
    await asyncio.sleep(0)
    assert await system_resolver("quick.test") == [PUBLIC]
    release.set()
    assert not slow.done()
    await slow


async def test_loopback_only_records_and_drops_other_urls_before_any_look_up(caplog):
    network = Network(outbound_loopback_only=True)
    for url in ("https://buyer.test/hook?key=secret", f"https://{PUBLIC}/", "http://buyer.test/"):
        with pytest.raises(Blocked):
            await network.post(url)
    assert network.lookups == network.requests == []
    assert "Dropped a request to https://buyer.test:" in caplog.text
    assert "secret" not in caplog.text


async def test_a_redirect_is_not_followed_and_proxy_variables_are_ignored(monkeypatch):
    with Receiver() as elsewhere, Receiver((307, {"Location": elsewhere.url}, b"")) as receiver:
        monkeypatch.setenv("ALL_PROXY", elsewhere.origin)
        reply = await on_loopback().post(f"http://localhost:{receiver.port}/", {}, b"{}")
    assert (reply.status, len(receiver.requests), elsewhere.requests) == (307, 1, [])


async def test_a_large_reply_is_refused_and_a_compressed_one_is_not_expanded():
    packed = gzip.compress(b"0" * 500_000)
    answers = (200, {}, b"0" * 1000), (200, {}, b"0" * 1001)
    client = on_loopback(outbound_max_bytes=1000)
    with Receiver(*answers, (200, {"Content-Encoding": "gzip"}, packed)) as receiver:
        assert len(await client.get(receiver.url)) == 1000
        with pytest.raises(Unreachable, match="MCP_OUTBOUND_MAX_BYTES"):
            await client.get(receiver.url)
        assert await client.get(receiver.url) == packed


async def test_a_reply_that_drips_is_cut_off():
    done = asyncio.Event()

    async def drip(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
        while not done.is_set():
            writer.write(b" ")
            await asyncio.sleep(0.02)
        writer.close()

    async with await asyncio.start_server(drip, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        with pytest.raises(Unreachable, match=r"no answer within 0\.3 s"):
            await on_loopback(outbound_timeout_seconds=0.3).get(url)
        done.set()


async def test_a_closed_port_is_unreachable():
    with pytest.raises(Unreachable, match="cannot connect"):
        await on_loopback().post(f"http://127.0.0.1:{free_port()}/", {}, b"{}")


async def test_tls_is_verified_against_the_name_not_the_pinned_address(tmp_path, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(self_signed("buyer.localhost", tmp_path / "pem"))
    with Receiver(tls=tls) as receiver:
        url = f"https://buyer.localhost:{receiver.port}/"
        with pytest.raises(Unreachable):
            await on_loopback().post(url, {}, b"{}")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pem"))
        client = on_loopback()
        assert (await client.post(url, {}, b"{}")).status == 200
        with pytest.raises(Unreachable):
            await client.post(url.replace("buyer", "other"), {}, b"{}")
    assert len(receiver.requests) == 1
