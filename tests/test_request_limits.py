"""The limits on what a request holds, through each way in."""

import json
from datetime import date

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http import AdcpServer, AuthInfo, HttpTransportOptions, create_app
from adcp_http import json as jsontext
from adcp_http.core.protocol.schemas import validator
from adcp_http.core.protocol.violations import find_violations
from adcp_http.signing import generate_key, public_jwk, sign_request
from adcp_http.signing.keys import Key
from tests.support import rpc
from tests.support.samples import ACCOUNT, buy_reply, buy_request, products_reply, products_request

BUYER = AuthInfo("buyer")
TOKEN = {"authorization": "Bearer " + "t" * 32}
HEADERS = {"content-type": "application/json", "accept": rpc.BOTH}
KEY = generate_key("buyer-1")


@pytest.fixture
async def server():
    server = AdcpServer("seller", "1", store="memory://")

    @server.tool(public=True)
    async def get_products(request):
        return products_reply()

    @server.tool
    async def create_media_buy(request):
        return buy_reply()

    @server.tool
    async def sync_audiences(request):
        return {"audiences": [{"audience_id": "a", "action": "created"}]}

    yield server
    await server.close()


@pytest.fixture
async def http(server):
    options = HttpTransportOptions(
        stateless=True,
        max_values=5000,
        auth_tokens={"buyer": "t" * 32},
        signing_buyers=[{"name": "signer", "keys": [public_jwk(KEY)]}],
    )
    app = create_app(server, options)
    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
        yield http
    await app.close()


def body_for(path, arguments, tool="get_products"):
    if path == "/mcp":
        return jsontext.encode(rpc.tool_call(tool, arguments))
    part = {"data": {"skill": tool, "input": arguments}}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [part]}
    return jsontext.encode(rpc.request("SendMessage", {"message": message}))


async def error_of(server, tool, request):
    return (await server.invoke(tool, request, BUYER)).structured_content["adcp_error"]


@pytest.mark.parametrize("path", ["/mcp", "/a2a"])
@pytest.mark.parametrize(
    ("headers", "values", "limit"),
    [
        ({}, [0] * 1900, None),
        ({}, [0] * 2000, "2,000 values (MCP_MAX_ANONYMOUS_VALUES)"),
        ({}, [1e308] * 7, "2,000 values (MCP_MAX_ANONYMOUS_VALUES)"),
        (TOKEN, [0] * 4900, None),
        (TOKEN, ['",[{1e308\\'] * 4900, None),
        (TOKEN, [1.7e308, 2**256, 5e-324], None),
        (TOKEN, [{}] * 5000, "5,000 values (MCP_MAX_VALUES)"),
        (TOKEN, [10**30] * 170, "5,000 values (MCP_MAX_VALUES)"),
        (TOKEN, [5e-324] * 20, "5,000 values (MCP_MAX_VALUES)"),
    ],
)
async def test_values_are_limited(http, path, headers, values, limit):
    body = body_for(path, products_request(ext={"a": values}))
    reply = await http.post(path, content=body, headers=HEADERS | headers)
    assert (limit or '"product_id"') in reply.text


async def test_invoke_has_the_same_limit(server):
    error = await error_of(server, "get_products", products_request(ext={"a": [0] * 525_000}))
    assert error["code"] == "INVALID_REQUEST"
    assert "525,000 values (MCP_MAX_VALUES)" in error["message"]


TEXTS = st.text('[]{}",\\e9', max_size=5)
DOCUMENTS = st.recursive(
    TEXTS | st.integers(-(10**19), 10**19),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=12,
)


def values_in(value):
    members = value.values() if isinstance(value, dict) else value
    return 1 + (sum(map(values_in, members)) if isinstance(value, dict | list) else 0)


@given(DOCUMENTS)
def test_values_are_counted_exactly(document):
    text, values = json.dumps(document, indent=1).encode(), values_in(document)
    assert jsontext.has_more_values(text, values - 1)
    assert not jsontext.has_more_values(text, values)


async def test_a_large_context_is_refused_and_not_echoed(server):
    request = buy_request(context={"a": "x" * 2**20})
    response = await server.invoke("create_media_buy", request, BUYER)
    error = response.structured_content["adcp_error"]
    assert (error["field"], len(response.body) < 1000) == ("context", True)
    assert "1,048,576 bytes (MCP_MAX_CONTEXT_BYTES)" in error["message"]

    request["context"] = {"a": "x" * (2**20 - 8)}
    response = await server.invoke("create_media_buy", request, BUYER)
    assert response.structured_content["context"] == request["context"]


@pytest.mark.parametrize(("headers", "status"), [({}, 401), (TOKEN, 200)])
async def test_a_long_batch_needs_credentials(http, headers, status):
    batch = [rpc.request("ping") | {"id": n} for n in range(5)]
    assert (await http.post("/mcp", json=batch[:4], headers=HEADERS)).status_code == 200
    reply = await http.post("/mcp", json=batch, headers=HEADERS | headers)
    assert reply.status_code == status
    assert status == 200 or "over 4 needs credentials (MCP_MAX_ANONYMOUS_BATCH)" in reply.text


async def test_a_large_booking_replays_however_its_values_are_spelt(server):
    def request(when, number):
        return buy_request("the-same-key-each-time", ext={"a": "x" * 2**20, "b": [when, number]})

    outcomes = [
        (await server.invoke("create_media_buy", request(*values), BUYER)).outcome
        for values in [("2030-01-31", 1), (date(2030, 1, 31), 1.0), ("2030-01-31", 2)]
    ]
    assert outcomes == ["completed", "replayed", "IDEMPOTENCY_CONFLICT"]


async def test_a_stranger_is_told_of_one_fault(http):
    body = body_for("/mcp", {"protocols": [1] * 1500}, "get_adcp_capabilities")
    issues = {}
    for name, headers in (("stranger", {}), ("buyer", TOKEN)):
        reply = await http.post("/mcp", content=body, headers=HEADERS | headers)
        issues[name] = reply.json()["result"]["structuredContent"]["adcp_error"]["issues"]
    assert issues["stranger"] == issues["buyer"][:1] != issues["buyer"]
    assert issues["stranger"][0]["pointer"] == "/protocols/0"


@pytest.mark.parametrize(("key", "status"), [(KEY, 200), (generate_key("buyer-1"), 401)])
async def test_a_large_body_is_read_only_under_a_true_signature(http, key, status):
    body, read = body_for("/mcp", products_request(ext={"a": "x" * 100_000})), []

    async def content():
        read.append(True)
        yield body

    headers = sign_request("POST", "http://localhost/mcp", HEADERS, body, Key(key))
    reply = await http.post("/mcp", content=content(), headers=headers)
    assert (reply.status_code, bool(read)) == (status, status == 200)
    assert status == 200 or "request_signature_invalid" in reply.headers["www-authenticate"]


def audience(members):
    audiences = [{"audience_id": "a", "add": members}]
    return {"idempotency_key": "k" * 16, "account": ACCOUNT, "audiences": audiences}


def members(count):
    return [{"external_id": str(n), "hashed_email": f"{n:064x}"} for n in range(count)]


async def test_an_audience_of_100_000_is_accepted(server):
    response = await server.invoke("sync_audiences", audience(members(100_000)), BUYER)
    assert not response.is_error


@pytest.mark.parametrize("position", [0, 3, 4, 5, 777, 2998, 2999])
async def test_a_fault_is_found_anywhere_in_a_long_array(server, position):
    added = members(3000)
    added[position]["hashed_email"] = "plain@buyer.example"
    error = await error_of(server, "sync_audiences", audience(added))
    assert error["field"] == f"audiences[0].add[{position}].hashed_email"
    assert "must match the pattern" in error["message"]


async def test_many_faults_under_a_union_give_the_error_that_few_do(server):
    def request(count):
        brand = {"domain": "b.example", "countries": list(range(count))}
        return products_request(account={"brand": brand, "operator": "a.example"})

    few, many = [await error_of(server, "get_products", request(n)) for n in (4, 330_000)]
    assert few == many
    assert few["field"] == "account.brand.countries[0]"


REFINEMENTS = [{"proposal_id": f"p{n}", "action": "finalize"} for n in range(400)]


@pytest.mark.parametrize(
    ("schema", "document", "said"),
    [
        (
            "media-buy/refine-proposals-request.json",
            {"idempotency_key": "k" * 16, "refinements": REFINEMENTS},
            "refinements has more than 25 items",
        ),
        (
            "core/brand-ref.json",
            {"domain": "b.example", "countries": [a + b for a in "ABCD" for b in "ABCD"] * 30},
            "countries has non-unique elements",
        ),
        (
            "core/brand-ref.json",
            {"domain": "a" * 50_000 + "!"},
            "domain must match the pattern",
        ),
        (
            "media-buy/get-products-request.json",
            {f"field_{n}": n for n in range(500)} | {"buying_mode": "wholesale", "brand": 1},
            "breaks its schema",
        ),
        (
            "media-buy/get-products-request.json",
            {"buying_mode": "wholesale"} | {f"field_{n}": n for n in range(500)} | {"brand": 1},
            "brand must be of type object",
        ),
    ],
    ids=["too many", "repeats", "long text", "wide, required last", "wide"],
)
def test_an_excerpt_shows_no_fault_that_the_whole_lacks(schema, document, said):
    found = find_violations(validator("3.2", schema), document, len(jsontext.encode(document)))
    assert len(found) == 1
    assert said in str(found[0])
    assert "is required" not in str(found[0])


@pytest.mark.parametrize(
    ("items", "repeats"),
    [([1, 1.0], True), ([{"a": 1, "b": 2}, {"b": 2, "a": 1}], True), ([2**64, 2**64 + 1], False)],
)
async def test_items_that_are_not_text_are_still_held_unique(server, items, repeats):
    error = await error_of(server, "get_products", products_request(preferred_delivery_types=items))
    assert any(issue["keyword"] == "uniqueItems" for issue in error["issues"]) == repeats
