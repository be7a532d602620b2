import io
import json
import re
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from adcp_http.cli import main
from tests.support.a2a import TOKENS
from tests.support.a2a_agent import Gate
from tests.support.certificates import self_signed
from tests.support.receiver import Receiver
from tests.support.samples import buy_request, products_request
from tests.support.signing import new_buyer
from tests.support.worker import Worker, environment

KEY, BUYER = new_buyer("carol")
ANN = ("--token", "ann-token")
JSON = {"Content-Type": "application/json"}
HOSTILE = "a\x1b[2Jb\x9b\x07\r\u202ec\nforged: line"

THEIR_SERVER = """
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("theirs")

@server.tool(structured_output=False)
async def greet(name: str, ctx: Context) -> str:
    await ctx.report_progress(1, 2, "Thinking")
    return f"Hello, {name}"

app = server.streamable_http_app()
"""


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Worker(
        tmp_path_factory.mktemp("call"),
        MCP_SERVER="tests.support.a2a_agent:server",
        MCP_AUTH_TOKENS=TOKENS,
        MCP_SIGNING_BUYERS=json.dumps([BUYER]),
    ) as worker:
        yield worker


@pytest.fixture(params=["/mcp", "/a2a"])
def url(request, worker):
    return worker.url + request.param


@pytest.fixture
def call(capsys, monkeypatch):
    monkeypatch.delenv("ADCP_AUTH_TOKEN", raising=False)

    def call(*arguments):
        words = [json.dumps(each) if isinstance(each, dict) else str(each) for each in arguments]
        code = main(["call", *words])
        return code, *capsys.readouterr()

    return call


def rpc(**fields):
    return 200, JSON, json.dumps({"jsonrpc": "2.0", "id": 1, **fields}).encode()


def test_the_result_is_an_outline_and_progress_goes_beside_it(call, url):
    code, out, err = call(url, "get_products", products_request(context={"step": "Searching"}))
    assert (code, err) == (0, "[ 50%] Searching\n")
    assert out.startswith("products:\n  - product_id: video\n    name: Pre-roll\n")


def test_json_is_exact(call, url):
    context = {"n": 9007199254740993, "text": "é"}
    code, out, _ = call(url, "get_products", products_request(context=context), "--json")
    assert (code, json.loads(out)["context"]) == (0, context)


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_an_agents_text_cannot_drive_the_terminal(call, url, flags):
    context = {"step": HOSTILE, HOSTILE: [HOSTILE]}
    _, out, err = call(url, "get_products", products_request(context=context), *flags)
    assert "[2Jb" in out and "[2Jb" in err
    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert not re.search("^forged", out + err, re.MULTILINE)


def test_nor_can_its_error_message(call):
    with Receiver(rpc(error={"code": -32603, "message": HOSTILE})) as agent:
        code, _, err = call(agent.url, "get_products")
    assert (code, r"a\x1b[2Jb\x9b" in err) == (1, True)


def test_the_key_that_is_shown_replays_the_booking(call, url):
    request = buy_request()
    del request["idempotency_key"]
    _, first, err = call(url, "create_media_buy", request, "--json", *ANN)
    request |= json.loads("{" + err[err.index('"') :] + "}")
    _, again, err = call(url, "create_media_buy", request, "--json", *ANN)
    assert (json.loads(again), err) == (json.loads(first) | {"replayed": True}, "")


def test_a_hand_off_succeeds_and_says_how_to_follow_it(call, url):
    code, out, err = call(url, "create_media_buy", buy_request(context={"hand_off": 1}), *ANN)
    assert (code, "status: submitted" in out, "get_task_status" in err) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["create_media_buy", buy_request(packages=7), *ANN], 1, "code: VALIDATION_ERROR"),
        (["get_prodcuts", *ANN], 1, "Unknown tool"),
        (["get_products", "{'brief': 1}"], 2, "Cannot read the JSON argument"),
        (["get_products", "request.json"], 2, "@FILE"),
        (["get_products", "@nowhere.json"], 2, "No such file"),
        (["get_products", "[]"], 2, "must be a JSON object"),
        ([{"brief": "video"}], 2, "TOOL must be"),
        (["get_products", "--token", "two words"], 2, "one word"),
        (["get_products", "--key-id", "k"], 2, "need --key"),
        (["create_media_buy", buy_request()], 3, "--token"),
        (["get_products", "--token", "wrong"], 3, "came from --token"),
    ],
)
def test_a_failure_has_its_exit_code_and_its_cause(call, url, arguments, code, words):
    exited, out, err = call(url, *arguments)
    assert (exited, words in out + err) == (code, True), out + err


def test_no_answer_has_its_own_exit_code(call, worker, tmp_path):
    gate = Gate.in_folder(tmp_path)
    slow = products_request(context=gate.context)
    with Receiver((200, {}, b"<html>")) as page, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcomes = [
            call(f"127.0.0.1:{deaf.getsockname()[1]}/mcp", "get_products"),
            call(page.url, "get_products"),
            call(page.url, "get_products", "--a2a"),
            call(worker.url + "/mcp", "get_products", slow, "--timeout", "0.2"),
        ]
    gate.open()
    causes = ["No answer from http://127.0.0.1", "not JSON-RPC", "no A2A agent card", "--timeout"]
    for (code, _, err), cause in zip(outcomes, causes, strict=True):
        assert (code, cause in err) == (4, True), err


@pytest.mark.parametrize(
    "target", [("",), ("/mcp/",), ("", "--a2a"), ("/a2a/",), ("/.well-known/agent.json",)]
)
def test_any_of_an_agents_addresses_will_do(call, worker, target):
    assert call(worker.url + target[0], "get_adcp_capabilities", *target[1:])[0] == 0


def test_the_request_comes_from_a_file_or_stdin_as_editors_save_it(call, url, monkeypatch):
    text = json.dumps(products_request(), indent=2).replace("\n", "\r\n")
    Path("request.json").write_bytes(text.encode("utf-8-sig"))
    Path("wide.json").write_bytes(text.encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-8-sig"))))
    plain = call(url, "get_products", products_request())
    assert call(url, "get_products", "@request.json") == call(url, "get_products", "-") == plain
    assert "not UTF-8" in call(url, "get_products", "@wide.json")[2]


@pytest.mark.parametrize("source", ["file", "variable", "folder"])
def test_the_token_comes_from_a_file_a_variable_or_the_folder(call, url, source, monkeypatch):
    path = Path(".adcp/token" if source == "folder" else "token.txt")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(" ann-token\r\n".encode("utf-8-sig"))
    if source == "variable":
        monkeypatch.setenv("ADCP_AUTH_TOKEN", "Bearer ann-token")
    flags = ["--token-file", path] if source == "file" else []
    assert call(url, "create_media_buy", buy_request(), *flags)[0] == 0


def test_the_folders_token_goes_to_loopback_alone_and_never_through_a_proxy(call, monkeypatch):
    Path(".adcp").mkdir()
    Path(".adcp/token").write_text("local-secret")
    with Receiver() as proxy, Receiver() as local:
        monkeypatch.setenv("http_proxy", proxy.origin)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        call(f"http://0.0.0.0:{proxy.port}/mcp", "get_products")  # not a loopback address
        call(local.url, "get_products")
    assert [request.headers.get("authorization") for request in proxy.requests] == [None]
    assert local.requests[0].headers["authorization"] == "Bearer local-secret"


def test_credentials_do_not_follow_a_redirect_or_a_card_to_another_origin(call):
    with Receiver() as other:
        card = 200, JSON, json.dumps({"url": other.url}).encode()
        with Receiver((307, {"Location": other.url}, b""), card) as agent:
            outcomes = [call(agent.url, "get_products", *ANN, *flag) for flag in ([], ["--a2a"])]
    assert [(code, other.url in err) for code, _, err in outcomes] == [(4, True)] * 2
    assert other.requests == []


def test_a_certificate_is_trusted_only_once_it_is_named(call, tmp_path, monkeypatch):
    pem = self_signed("localhost", tmp_path / "agent.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with Receiver(rpc(error={"code": -32603, "message": "Reached"}), tls=tls) as agent:
        url = f"https://localhost:{agent.port}/mcp"
        outcomes = [call(url, "get_products")]
        for file in "missing.pem", pem:
            monkeypatch.setenv("SSL_CERT_FILE", str(file))
            outcomes.append(call(url, "get_products"))
    assert [code for code, _, _ in outcomes] == [4, 2, 1]
    assert ["SSL_CERT_FILE" in err for _, _, err in outcomes] == [True, True, False]


def test_a_key_alone_buys(call, url):
    Path("key.json").write_text(json.dumps(KEY))
    Path(".adcp").mkdir()
    Path(".adcp/token").write_text("ann-token")
    assert call(url, "create_media_buy", buy_request(), "--key", "key.json")[0] == 0
    unknown = call(url, "create_media_buy", buy_request(), "--key", "key.json", "--key-id", "x")
    assert (unknown[0], "request_signature_key_unknown" in unknown[2]) == (3, True)


def test_it_calls_a_server_of_the_mcp_sdk(call, tmp_path):
    Path("theirs.py").write_text(THEIR_SERVER)
    with Worker(tmp_path, "theirs:app") as theirs:
        greeted = call(theirs.url + "/mcp/", "greet", {"name": "Ann"})
        refused = call(theirs.url, "greet")
    assert greeted == (0, "Hello, Ann\n", "[ 50%] Thinking\n")
    assert refused[0] == 1


def test_it_calls_a_server_that_has_no_handshake(call, worker):
    def relay(received):
        if received.json["method"] == "initialize":
            return 400, *rpc(error={"code": -32022, "message": "Unsupported"})[1:]
        headers = {name: value for name, value in received.headers.items() if name != "host"}
        reply = httpx2.post(
            worker.url + "/mcp", content=received.body, headers=headers, trust_env=False
        )
        return reply.status_code, {"Content-Type": reply.headers["content-type"]}, reply.content

    with Receiver(answer=relay) as agent:
        code, out, _ = call(agent.url, "get_products", products_request())
    assert (code, "product_id: video" in out) == (0, True)


def test_it_polls_an_agent_that_speaks_only_a2a_0_3(call):
    task = {"kind": "task", "id": "t", "status": {"state": "working"}}
    artifact = {"parts": [{"kind": "text", "text": "Done"}, {"kind": "data", "data": {"n": 1}}]}
    done = task | {"status": {"state": "completed"}, "artifacts": [artifact]}
    card = 200, JSON, b'{"url": "/rpc", "protocolVersion": "0.3.0"}'
    with Receiver(404, card, rpc(result=task), rpc(result=done)) as agent:
        assert call(agent.origin, "get_products", "--a2a") == (0, "n: 1\n", "")
    sent, polled = (request.json for request in agent.requests[2:])
    assert sent["params"]["message"]["parts"][0]["data"] == {
        "skill": "get_products",
        "parameters": {},
    }
    assert (sent["method"], polled["method"]) == ("message/send", "tasks/get")


def test_it_loads_neither_an_sdk_nor_the_server(worker):
    program = Path(sys.executable).with_name("adcp-http")
    command = [program, "call", worker.url + "/mcp", "get_adcp_capabilities"]
    env = environment(PYTHONPROFILEIMPORTTIME=1, PYTHONIOENCODING="ascii")
    ran = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "httpx2" in imported
    assert not imported & {"mcp", "mcp_types", "a2a", "uvicorn", "adcp_http.runtime"}
