"""The steps that need Docker or AWS are not run: the page says so."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.operating import ShippedNginx
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.samples import buy_request, products_request
from tests.support.worker import Worker, free_port, is_listening, wait_for

PAGE = "docs/deployment.md"
ASGI, MOUNTED, _ = examples(PAGE, "python")


@pytest.fixture(autouse=True)
def seller(clean_surroundings):
    Path("seller.py").write_text("from tests.operations.agent import server")


@pytest.mark.slow
async def test_the_two_workers_share_a_token_and_a_store_behind_nginx(tmp_path):
    [script], other = examples(PAGE, "sh"), free_port()
    shell = Worker(tmp_path, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    script = script.replace("8001", str(shell.port)).replace("8002", str(other))
    shell.command = ["sh", "-c", f"{script}wait"]
    with shell, ShippedNginx(tmp_path, shell.port, other) as nginx:
        wait_for(lambda: is_listening(other), "the second worker")
        token, request = Path(".adcp/token").read_text().strip(), buy_request()
        async with Rpc(nginx.url, token=token, headers={"host": "ads.invalid"}) as rpc:
            first = await rpc.call("create_media_buy", request)
            assert await rpc.call("create_media_buy", request) == first | {"replayed": True}
            headers = (await rpc.http.get(f"{nginx.url}/health")).headers
    assert headers["strict-transport-security"].startswith("max-age=31536000")


@pytest.mark.parametrize(
    ("code", "prefix", "host"),
    [(ASGI, "", {"VERCEL": 1}), (MOUNTED, "/agent", {})],
    ids=["asgi", "mounted"],
)
async def test_each_app_serves(tmp_path, code, prefix, host):
    Path("index.py").write_text(code)
    with Worker(tmp_path, "index:app", MCP_AUTH_TOKENS="acme:token", **host) as worker:
        async with Rpc(worker.url + prefix, token="token") as rpc:
            assert (await rpc.call("get_products", products_request()))["products"]


async def test_a_mounted_agents_documents_are_at_the_hosts_root(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "seller", raising=False)
    monkeypatch.setenv("MCP_AUTH_JWT_ISSUER", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MCP_AUTH_JWT_AUDIENCE", "http://localhost/agent/mcp")
    exec(MOUNTED, example := {})
    del sys.modules["seller"]

    async def document(name):
        reply = await Rpc(app=example["app"]).http.get(f"http://localhost/.well-known/{name}")
        return reply.raise_for_status().json()

    async with example["agent"].lifespan():
        for name in "oauth-protected-resource/agent/mcp", "oauth-protected-resource":
            assert (await document(name))["resource"] == "http://localhost/agent/mcp"
        assert (await document("agent-card.json"))["url"] == "http://localhost/agent/a2a"
        assert (await document("jwks.json"))["keys"]
        assert (await document("brand.json"))["agents"][0]["url"] == "http://localhost/agent/mcp"


def test_the_env_file_sets_what_compose_reads():
    [text], compose = examples(PAGE, "ini"), (ROOT / "deploy/compose.yaml").read_text()
    assert all(f"${{{line.partition('=')[0]}:" in compose for line in text.splitlines())
