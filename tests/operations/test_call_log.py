import asyncio
import logging
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from adcp_http import AuthInfo
from tests.operations import agent
from tests.support.operating import logged_calls
from tests.support.rpc import tool_call
from tests.support.samples import buy_request, products_request
from tests.support.stores import until
from tests.support.worker import environment


async def test_each_call_is_one_line(serve, capsys):
    app, rpc = serve()
    before, buy = datetime.now(UTC), buy_request()
    first = await rpc.post(tool_call("create_media_buy", buy))
    await rpc.call("create_media_buy", buy)
    await rpc.call("get_products", products_request(ext={"error": "MY_OWN"}))
    await app.close()
    text = capsys.readouterr().err
    lines = logged_calls(text)
    assert [(line["tool"], line["outcome"]) for line in lines] == [
        ("create_media_buy", "completed"),
        ("create_media_buy", "replayed"),
        ("get_products", "MY_OWN"),
    ]
    assert (lines[0]["caller"], lines[0]["ip"]) == ("acme", "127.0.0.1")
    assert lines[0]["request_id"] == first.headers["x-request-id"] != lines[1]["request_id"]
    assert before <= datetime.fromisoformat(lines[0]["time"]) <= datetime.now(UTC)
    assert 0 < lines[0]["duration_ms"] <= (datetime.now(UTC) - before).total_seconds() * 1000
    assert agent.TOKEN not in text and buy["idempotency_key"] not in text


async def test_a_logging_set_up_gets_records_and_stderr_none(serve, caplog, capsys):
    caplog.set_level(logging.INFO)
    _, rpc = serve()
    await rpc.call("get_products", products_request())

    def records():
        return [record for record in caplog.records if record.name == "adcp_http.calls"]

    await until(records)
    [record] = records()
    assert (record.tool, record.caller) == ("get_products", "acme")
    assert logged_calls(record.getMessage())[0]["outcome"] == "completed"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("by_option", [True, False])
async def test_it_can_be_turned_off(serve, capsys, caplog, by_option):
    if not by_option:
        caplog.set_level(logging.WARNING, "adcp_http.calls")
    app, rpc = serve(call_log=not by_option)
    await rpc.call("get_products", products_request())
    await app.close()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ['a"\n{"time"', "café\u2028x", "\udc00", "x" * 5000])
async def test_any_name_stays_inside_its_line(serve, capsys, name):
    app, _ = serve()
    for _ in range(40):
        await app.server.invoke("get_products", products_request(), AuthInfo(name))
    await app.close()
    text = capsys.readouterr().err
    assert [line["caller"] for line in logged_calls(text)] == [name] * 40
    assert len(text.splitlines()) == 40


@pytest.mark.parametrize(
    ("sent", "taken"),
    [("Root=1-abc:2_f.e", True), ("a b", False), ('a"', False), ("x" * 129, False), ("", False)],
)
async def test_a_clients_request_id_is_taken_only_if_safe(serve, sent, taken):
    _, rpc = serve()
    call = tool_call("get_products", products_request())
    response = await rpc.post(call, headers={"x-request-id": sent})
    id = response.headers["x-request-id"]
    assert response.json()["result"]["structuredContent"]["ext"]["seen"]["request_id"] == id
    assert id == sent if taken else id.isalnum() and len(id) == 16


async def test_a_call_that_its_caller_gave_up_is_logged(serve, capsys, tmp_path):
    app, rpc = serve()
    gate = agent.Gate(tmp_path / "gate")
    call = asyncio.create_task(rpc.call("get_products", products_request(ext=gate.ext)))
    await until(gate.is_reached)
    call.cancel()
    await asyncio.wait([call])
    await app.close()
    assert [line["outcome"] for line in logged_calls(capsys.readouterr().err)] == ["cancelled"]


SCRIPT = """
import asyncio, logging, sys
{set_up}
root = logging.getLogger()
before = root.level, list(root.handlers)

from adcp_http import create_app
from tests.operations.agent import server

create_app(server), create_app(server)
for _ in range(2):
    asyncio.run(server.invoke("get_adcp_capabilities"))
assert (root.level, root.handlers) == before
assert not [name for name in sys.modules if name.startswith(("prometheus", "opentelemetry"))]
"""


@pytest.mark.parametrize("set_up", ["", "logging.basicConfig(level='INFO', format='%(message)s')"])
def test_two_apps_leave_logging_alone_and_log_each_call_once_by_exit(set_up):
    command = [sys.executable, "-c", SCRIPT.format(set_up=set_up)]
    ran = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert len(logged_calls(ran.stderr)) == len(ran.stderr.splitlines()) == 2
