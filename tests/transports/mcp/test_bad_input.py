"""Whatever a client sends, it gets a clear refusal, and the next call works."""

import gzip
import json
import socket
import zlib

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.rpc import BOTH, Rpc, initialize, messages_in, modern, request
from tests.support.samples import products_request
from tests.support.worker import Worker
from tests.transports.mcp.agent import ALICE, AUTH_TOKENS, Gate
from tests.transports.mcp.serving import app_of, search, steps

HEADERS = {"authorization": f"Bearer {ALICE}", "accept": BOTH, "content-type": "application/json"}

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)
METHODS = [
    "initialize", "ping", "tools/list", "tools/call", "server/discover", "resources/read",
    "resources/subscribe", "prompts/get", "completion/complete", "logging/setLevel",
    "notifications/cancelled", "notifications/progress",
]  # fmt: skip
FIELDS = ["arguments", "uri", "level", "requestId", "protocolVersion", "capabilities", "clientInfo"]
params = st.fixed_dictionaries(
    {},
    optional={
        "name": st.sampled_from(["get_products", "whoami", "pitch"]) | values,
        "_meta": st.fixed_dictionaries({"progressToken": values}) | values,
        **dict.fromkeys(FIELDS, values),
    },
)
requests = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0"), "method": st.sampled_from(METHODS), "params": params},
    optional={"id": st.integers()},
)
envelopes = st.fixed_dictionaries(
    {"jsonrpc": st.just("2.0")},
    optional=dict.fromkeys(["id", "method", "params", "result", "error"], values),
)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(
        tmp_path_factory.mktemp("worker"),
        MCP_SERVER="tests.transports.mcp.full_agent:server",
        MCP_AUTH_TOKENS=AUTH_TOKENS,
    ) as worker:
        yield worker


@pytest.fixture
def post(worker):
    """Posts in a session. Afterwards a call must work, with no stack trace in the log."""
    logged = len(worker.log)
    with httpx2.Client(headers=HEADERS, timeout=60, verify=False, trust_env=False) as http:

        def post(body, headers=None):
            content = body if isinstance(body, bytes) else json.dumps(body)
            return http.post(f"{worker.url}/mcp", content=content, headers=headers)

        http.headers["mcp-session-id"] = post(initialize("2025-03-26")).headers["mcp-session-id"]
        yield post
        assert steps([post(search()).json()]) == ["result"]
    assert "Traceback" not in worker.log[logged:]


def assert_clear(response):
    assert response.status_code in (200, 202, 400, 404), response.text
    for answers in messages_in(response) if response.status_code != 202 else ():
        for answer in answers if isinstance(answers, list) else [answers]:
            if "result" not in answer:
                assert answer["error"]["message"] and answer["error"]["code"] != -32603


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"jsonrpc": "2.0", "id": 1,', 400, "not valid JSON"),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "p\x97"}', 400, "UTF-8"),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "\\ud800"}', 400, "not valid JSON"),
        (b'{"jsonrpc": "2.0", "id": %s}' % (b"9" * 10_000), 400, "not valid JSON"),
        (b'{"jsonrpc": "2.0", "id": 1, "method": 7}', 400, "method"),
        (b'"ping"', 400, "object"),
        (b"[" * 100_000 + b"]" * 100_000, 400, "MCP_MAX_NESTING"),
        (b"[" * 65 + b"]" * 65, 400, "MCP_MAX_NESTING"),
    ],
    ids=["cut", "cp1252", "surrogate", "huge id", "method", "string", "very deep", "deep"],
)
def test_a_bad_body_is_refused_with_its_cause(post, body, status, cause):
    response = post(body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def start_post(worker, length):
    connection = socket.create_connection(("127.0.0.1", worker.port), timeout=60)
    fields = HEADERS | modern(search())[1] | {"host": "localhost", "content-length": length}
    lines = ["POST /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def test_a_50_mb_body_is_refused_before_it_has_been_sent(post, worker):
    with start_post(worker, 50_000_000) as connection:
        connection.sendall(b" " * 10_000)
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_no_handler_runs_for_a_body_that_was_cut_off(post, worker, tmp_path):
    gate = Gate(tmp_path / "gate")
    body = json.dumps(modern(search(gate=gate))[0]).encode()
    with start_post(worker, len(body) + 1) as connection:
        connection.sendall(body)
    assert steps([post(search(sleep=0.1)).json()]) == ["result"]
    assert not gate.has("waiting")


@settings(max_examples=200)
@given(body=values | envelopes | requests | st.lists(requests, max_size=3))
@pytest.mark.slow
def test_any_json_as_envelope_gets_a_clear_answer(post, body):
    assert_clear(post(body))


@settings(max_examples=60)
@given(method=st.sampled_from(METHODS), params=params)
def test_any_params_in_a_modern_request_get_a_clear_answer(post, method, params):
    body, headers = modern(request(method))
    body["params"] = params | body["params"]
    assert_clear(post(body, headers | {"mcp-name": "whoami"}))


@settings(max_examples=100)
@given(
    tool=st.sampled_from(["get_products", "create_media_buy", "get_adcp_capabilities", "change"]),
    arguments=st.dictionaries(
        st.sampled_from([*products_request(), "context", "adcp_version", "packages", "uris"]),
        values,
    )
    | values,
)
def test_any_json_as_arguments_gets_a_clear_answer(post, tool, arguments):
    response = post(request("tools/call", {"name": tool, "arguments": arguments}))
    assert_clear(response)
    assert "SERVICE_UNAVAILABLE" not in response.text


@pytest.mark.parametrize("path", ["/mcp", "/a2a", "/sse/message"])
@pytest.mark.parametrize(
    ("encode", "headers", "cause"),
    [
        (lambda text: gzip.compress(text.encode()), {"content-encoding": "gzip"}, "gzip"),
        (lambda text: gzip.compress(text.encode()), {}, "gzip"),
        (lambda text: zlib.compress(text.encode()), {"content-encoding": "Deflate"}, "deflate"),
        (
            lambda text: text.encode("latin-1"),
            {"content-type": "application/json; charset=latin1"},
            "latin1",
        ),
    ],
)
async def test_a_body_in_another_encoding_is_told_so(path, encode, headers, cause):
    app = app_of(legacy_sse_enabled=True)
    body = encode('{"jsonrpc": "2.0", "id": "é", "method": "ping"}')
    async with Rpc(app=app) as rpc:
        headers = {"content-type": "application/json"} | headers
        reply = await rpc.http.post(f"http://localhost{path}", content=body, headers=headers)
    await app.close()
    assert reply.status_code == 415 and cause in reply.json()["error"]["message"]
