import httpx2
import pytest
from starlette.testclient import TestClient

from adcp_http import HttpTransportOptions
from adcp_http.middleware.proxy import parse_trust
from tests.support.stack import call, make_stack

THROUGH_PROXY = {"x-forwarded-for": "192.0.2.1"}


@pytest.mark.parametrize(
    ("settings", "host", "status"),
    [
        ({}, "localhost:8000", 200),
        ({}, "LOCALHOST.", 200),
        ({}, "127.0.0.1:1", 200),
        ({}, "[::1]:8000", 200),
        ({}, "other.invalid", 403),
        ({}, "localhost.other.invalid", 403),
        ({}, "localhost@other.invalid", 400),
        ({}, "localhost:99999", 400),
        ({}, "localhost..", 400),
        ({}, "", 400),
        ({"bind_host": "192.0.2.5"}, "192.0.2.5:8000", 200),
        ({"bind_host": "2001:db8::5"}, "[2001:db8::5]:8000", 200),
        ({"bind_host": "0.0.0.0"}, "other.invalid", 403),
        ({"trust_proxy": "loopback"}, "other.invalid", 403),
        ({"allowed_hosts": "Seller.Localhost"}, "seller.localhost:8443", 200),
        ({"allowed_hosts": "seller.localhost"}, "localhost", 200),
        ({"allowed_hosts": "https://seller.localhost/mcp"}, "seller.localhost", 200),
        ({"allowed_hosts": "seller.localhost:443"}, "seller.localhost", 200),
        ({"allowed_hosts": "seller.localhost:8443"}, "seller.localhost:8444", 403),
        ({"allowed_hosts": "*.seller.localhost"}, "a.seller.localhost:1", 200),
        ({"allowed_hosts": "*.seller.localhost"}, "notseller.localhost", 403),
        ({"allowed_hosts": "bücher.localhost"}, "xn--bcher-kva.localhost", 200),
        ({"allowed_hosts": "*"}, "other.invalid", 200),
        ({"allowed_hosts": "*"}, 'a"b', 400),
        ({"serverless": True}, "other.invalid", 200),
        ({"serverless": True, "allowed_hosts": "seller.localhost"}, "other.invalid", 403),
    ],
)
async def test_hosts(settings, host, status):
    reply = await call(make_stack(**settings), headers={"host": host})
    assert reply.status == status
    assert status != 403 or "MCP_ALLOWED_HOSTS" in reply["message"]


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"trust_proxy": "loopback"}, 200),
        ({}, 403),
        ({"trust_proxy": "10.0.0.1"}, 403),
        ({"trust_proxy": "loopback", "allowed_hosts": "another.localhost"}, 403),
    ],
)
async def test_a_trusted_proxy_decides_the_host_unless_there_is_a_list(settings, status):
    reply = await call(
        make_stack(**settings), headers={"host": "seller.localhost", **THROUGH_PROXY}
    )
    assert reply.status == status


@pytest.mark.parametrize(
    ("settings", "host", "origin", "status"),
    [
        ({}, "localhost:8000", "http://localhost:8000", 200),
        ({}, "localhost:8000", "http://localhost:6274", 403),
        ({}, "localhost", "null", 403),
        ({}, "localhost", "", 403),
        ({"cors_origin": "*"}, "localhost", "null", 200),
        ({"cors_origin": "http://a.localhost"}, "localhost", "http://a.localhost", 200),
        ({"cors_origin": "http://a.localhost"}, "localhost", "https://a.localhost", 403),
        ({"allowed_hosts": "a.localhost"}, "a.localhost", "https://a.localhost", 200),
        # A page on a rebound name supplies Host, Origin and any forwarded header it likes.
        ({"allowed_hosts": "*"}, "other.invalid", "http://other.invalid", 403),
        ({"trust_proxy": "loopback"}, "other.invalid", "http://other.invalid", 403),
    ],
)
async def test_origins(settings, host, origin, status):
    headers = {"host": host, "origin": origin, **THROUGH_PROXY}
    reply = await call(make_stack(**settings), headers=headers)
    assert reply.status == status
    assert status != 403 or "MCP_CORS_ORIGIN" in reply["message"]


@pytest.mark.parametrize(
    ("bound", "host", "settings", "status"),
    [
        ("192.0.2.5", "192.0.2.5:8000", {}, 200),
        ("2001:db8::5", "[2001:db8::5]:8000", {}, 200),
        ("192.0.2.5", "192.0.2.6:8000", {}, 403),
        ("127.0.0.1", "testserver", {}, 403),
        ("/run/agent", "agent", {}, 403),
        ("other.invalid", "other.invalid", {}, 403),
        ("other", "other", {"serverless": True, "allowed_hosts": "seller.localhost"}, 403),
    ],
)
async def test_the_address_of_the_socket_is_a_bind_host(bound, host, settings, status):
    reply = await call(make_stack(**settings), headers={"host": host}, server=(bound, 8000))
    assert reply.status == status


async def test_test_clients_work_with_their_usual_hosts():
    assert TestClient(make_stack()).get("/").json()["host"] == "testserver"
    transport = httpx2.ASGITransport(make_stack())
    async with httpx2.AsyncClient(transport=transport, base_url="http://test") as client:
        assert (await client.get("/")).json()["host"] == "test"
        assert (await client.get("/", headers={"host": "other"})).status_code == 403


@pytest.mark.parametrize(
    ("typed", "meant", "other"),
    [
        ("Straße.example", "xn--strae-oqa.example", "strasse.example"),
        ("ΟΔΟΣ-1.example", "xn---1-k9b7bby.example", "xn---1-k9b7bbs.example"),
    ],
)
async def test_a_name_outside_ascii_means_what_it_does_in_a_browser(typed, meant, other):
    stack = make_stack(allowed_hosts=typed, cors_origin=f"https://{typed}")
    for name, status in (meant, 200), (other, 403):
        assert (await call(stack, headers={"host": name})).status == status
        assert (await call(stack, headers={"origin": f"https://{name}"})).status == status
    assert HttpTransportOptions(host=typed).host == meant
    assert parse_trust(typed).host_names == (meant,)
