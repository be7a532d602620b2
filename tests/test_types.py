"""`adcp_http.types`, as type checkers and programs see it."""

import json
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

from adcp_http import AdcpServer, AuthInfo, types
from adcp_http.core.protocol import schemas
from tests.support.docs import examples
from tests.support.programs import CACHE, ROOT
from tests.support.samples import products_reply, products_request
from tests.support.worker import environment

# A checker must report each line that ends in a comment, with that word, and no other line.
HANDLERS = """
from adcp_http import MEDIA_BUY, AccountBook, AdcpServer, Context, account_id_of, paginate, paging
from adcp_http.types import (
    CreateMediaBuyRequest,
    CreateMediaBuyResponse,
    GetProductsRequest,
    GetProductsResponse,
    MediaBuyDelivery,
    Product,
    SyncAccountsRequest,
    SyncAccountsResponse,
)

server = AdcpServer("acme-sales", "1.0.0")
products: list[Product] = []


@server.tool
async def get_products(request: GetProductsRequest) -> GetProductsResponse:
    page = paginate(products, **paging(request))
    return {"products": page.items, "pagination": page.pagination, "cache_scope": "public"}


@server.tool
async def sync_accounts(request: SyncAccountsRequest, ctx: Context) -> SyncAccountsResponse:
    return await AccountBook().sync_accounts(request, ctx)


async def book(request: CreateMediaBuyRequest, ctx: Context) -> CreateMediaBuyResponse:
    print(request["end_tiem"])  # end_tiem
    return {"media_buy_id": "mb_1", "confirmed_at": None, "packages": []}  # revision


@server.tool(approve=book)
async def create_media_buy(request: CreateMediaBuyRequest, ctx: Context) -> CreateMediaBuyResponse:
    await ctx.store.put("requests", account_id_of(request["account"]), request)
    return await ctx.submit("Sales will review this")


async def elsewhere(request: GetProductsRequest, buy: MediaBuyDelivery, ctx: Context) -> None:
    MEDIA_BUY.move(buy, "paused")
    buy["status"] = "halted"  # halted
    submitted = await ctx.submit()
    print(submitted["task_id"], await server.invoke("get_products", request))
    await create_media_buy(request, ctx)  # CreateMediaBuyRequest
"""


def mypy(files):
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", CACHE / "mypy", *files]
    ran = subprocess.run(command, env=environment(MYPYPATH=ROOT), capture_output=True, text=True)
    found = re.findall(r"^(.+?):(\d+): error: (.*)", ran.stdout, re.MULTILINE)
    return [(file, int(line), message) for file, line, message in found]


def pyright(files):
    Path("pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    ran = subprocess.run([*command, *files], capture_output=True, text=True)
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in json.loads(ran.stdout)["generalDiagnostics"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("check", [mypy, pyright])
def test_a_checker_passes_the_manuals_agents_and_finds_each_mistake(check):
    sources = {
        "readme.py": examples("README.md", "python")[0],
        "agents.py": examples("docs/agents.md", "python")[0],
        "handlers.py": HANDLERS,
    }
    for name, source in sources.items():
        Path(name).write_text(source)
    mistakes = {
        ("handlers.py", number): line.partition("  # ")[2]
        for number, line in enumerate(HANDLERS.splitlines(), 1)
        if "  # " in line
    }
    found = check(sources)
    assert {(file, line) for file, line, _ in found} == mistakes.keys(), found
    for file, line, message in found:
        assert mistakes[file, line] in message


def test_each_tool_has_a_request_with_its_schemas_fields_and_a_response():
    release = schemas.RELEASES[-1]
    for tool, entry in schemas.manifest(release)["tools"].items():
        if tool.startswith("tasks"):  # an older name of a task tool, which the framework answers
            continue
        name = tool.title().replace("_", "")
        request, response = getattr(types, f"{name}Request"), getattr(types, f"{name}Response")
        schema = schemas.load(release, "/" + entry["request_schema"])
        assert request.__annotations__.keys() >= schema.get("properties", {}).keys(), tool
        assert request.__required_keys__ >= set(schema.get("required", ())), tool
        assert typing.is_typeddict(response), tool
        assert "status" not in response.__required_keys__, tool


def test_the_descriptions_are_in_the_source():
    assert "advertising" in types.Product.__doc__
    assert re.search(
        r'\n    po_number: .*\n    """\n    Purchase', Path(types.__file__).read_text("utf-8")
    )


async def test_a_typed_handler_gets_and_gives_plain_dicts():
    server = AdcpServer("acme-sales", "1.0.0", store="memory://")
    given = []

    @server.tool
    async def get_products(request: types.GetProductsRequest, ctx) -> types.GetProductsResponse:
        given.append(request)
        return types.GetProductsResponse(**products_reply())

    response = await server.invoke("get_products", products_request(), AuthInfo("ann"))
    await server.close()
    assert response.outcome == "completed"
    assert [type(request) for request in given] == [dict]


@pytest.mark.slow
def test_an_agent_that_imports_no_type_does_not_load_them():
    code = (
        "import sys, adcp_http; from adcp_http import *; adcp_http.app;"
        "print('adcp_http.server' in sys.modules, 'adcp_http.types' in sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True)
    assert ran.stdout.split() == [b"True", b"False"], ran.stderr
