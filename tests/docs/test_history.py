import asyncio
import re
import shlex

from adcp_http import AuthInfo
from adcp_http.core.call import HttpInfo
from adcp_http.core.call_records import CallRecord
from tests.operations.agent import build
from tests.support.docs import examples
from tests.support.operating import run_here
from tests.support.programs import ROOT
from tests.support.samples import buy_request

PAGE = "docs/history.md"


class Http(HttpInfo):
    ip, request_id = "203.0.113.7", "4b5f6410ea342054"


def test_the_examples_run_and_the_command_prints_what_is_shown(capsys):
    names = {}
    exec("".join(examples(PAGE, "python")), names)

    async def run():
        server, request = build(), buy_request("3f1c9a7e" * 2, budget="lots")
        await server.invoke("create_media_buy", request, AuthInfo("acme"), http=Http())
        await names["hold_back"](server, "video")
        assert await names["fields_at_fault"](server, "acme") == ["packages[0].budget"]
        await server.close()

    asyncio.run(run())
    lines = "".join(examples(PAGE, "sh")).splitlines()
    calls, actions, tasks = [run_here(capsys, *shlex.split(line)[1:])[1] for line in lines]
    [shown] = examples(PAGE, "text")
    assert calls[calls.index("acme") :] == shown[shown.index("acme") :]
    assert "ann  products.hold_back  video" in actions and tasks == "[]\n"


def test_every_field_of_a_record_is_described():
    table = (ROOT / PAGE).read_text().partition("## A record")[2].partition("## Bounds")[0]
    named = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert sorted(named) == sorted(CallRecord.__struct_fields__)
