import json
import subprocess

from tests.operations.agent import NAME
from tests.support.operating import COMMAND
from tests.support.rpc import request, tool_call
from tests.support.samples import products_request
from tests.support.worker import environment


def test_each_line_is_answered_however_it_is_written(tmp_path):
    context = {"text": "é" * 400_000, "big": 2**70}
    long_call = tool_call("get_products", products_request(context=context)) | {"id": "long"}
    lines = [
        json.dumps(request("ping", id="crlf")).encode() + b"\r",
        b"",
        b"{not json",
        b"[" * 1000 + b"]" * 1000,
        b"7",
        json.dumps(long_call).encode(),
        json.dumps(request("ping", id="unended")).encode(),
    ]
    (tmp_path / "input").write_bytes(b"\n".join(lines))
    with (tmp_path / "input").open("rb") as file:
        command = [*COMMAND, "serve", "--stdio", NAME]
        ran = subprocess.run(command, stdin=file, env=environment(), capture_output=True)

    assert ran.returncode == 0, ran.stderr
    replies = [json.loads(line) for line in ran.stdout.splitlines()]
    results = {reply["id"]: reply["result"] for reply in replies if "result" in reply}
    assert results.keys() == {"crlf", "long", "unended"}
    assert results["long"]["structuredContent"]["context"] == context
    codes = sorted(reply["error"]["code"] for reply in replies if "error" in reply)
    assert codes == [-32700, -32700, -32600]


def test_a_line_past_the_body_limit_is_refused_and_the_next_is_answered():
    pings = [
        request("ping", id="long") | {"params": {"a": "x" * 2**21}},
        request("ping", id="next"),
    ]
    ran = subprocess.run(
        [*COMMAND, "serve", "--stdio", NAME],
        input="\n".join(map(json.dumps, pings)).encode(),
        env=environment() | {"MCP_BODY_SIZE_LIMIT": "1mb"},
        capture_output=True,
    )
    refusal, answer = map(json.loads, ran.stdout.splitlines())
    assert "over 1,048,576 bytes (MCP_BODY_SIZE_LIMIT)" in refusal["error"]["message"]
    assert answer["id"] == "next"
