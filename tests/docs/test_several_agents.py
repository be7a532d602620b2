import json
import signal
from pathlib import Path

import pytest

from tests.support.docs import examples
from tests.support.operating import adcp_http
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import buy_request, products_request
from tests.support.worker import Worker

TITLES = examples("docs/deployment.md", "python")[-1]
SELLER = """
from contextlib import asynccontextmanager
from tests.support.bookings import book
from tests.support.samples import products_reply

@asynccontextmanager
async def lifespan(server):
    print("EVENT enter", server.name, flush=True)
    await server.shared.put("settings", "name", server.name)
    yield server.name
    print("EVENT leave", await server.shared.get("settings", "name"), flush=True)

async def get_products(request, ctx):
    buys = [buy["media_buy_id"] async for buy in ctx.store.each("buys")]
    return products_reply(ext={"agent": ctx.state, "buys": buys})

async def create_media_buy(request, ctx):
    if "po_number" in request:
        raise ConnectionError("the ad server hung up")
    return await book(request, ctx)
"""
SETTINGS = {
    "STORE_URL": "sqlite:///titles.db",
    "NEWS_TOKENS": "acme:news-token",
    "SPORT_TOKENS": "acme:sport-token",
}


def buyer_of(title, worker):
    return Rpc(worker.url, token=f"{title}-token", headers={"host": f"ads.{title}.example"})


@pytest.mark.slow
async def test_each_title_has_its_own_buys_callers_documents_and_lifespan(tmp_path):
    Path("seller.py").write_text(SELLER)
    Path("titles.py").write_text(TITLES)
    request, keys = buy_request(), []
    with Worker(tmp_path, "titles:app", **SETTINGS) as worker:
        for title, other in ("news", "sport"), ("sport", "news"):
            async with buyer_of(title, worker) as buyer:
                bought = await buyer.call("create_media_buy", request)
                seen = (await buyer.call("get_products", products_request()))["ext"]
                assert seen == {"agent": f"{title}-sales", "buys": [bought["media_buy_id"]]}
                await buyer.call("create_media_buy", buy_request(po_number=title))

                call = tool_call("get_products", products_request())
                for host, status in (f"ads.{other}.example", 401), ("ads.example", 404):
                    assert (await buyer.post(call, headers={"host": host})).status_code == status

                async def document(name, headers=buyer.headers, get=buyer.http.get):
                    return (await get(f"{worker.url}/.well-known/{name}", headers=headers)).text

                for name in "agent-card.json", "brand.json":
                    text = await document(name)
                    assert f"ads.{title}.example" in text and f"{other}-sales" not in text
                keys.append(json.loads(await document("jwks.json"))["keys"][0]["x"])
                for probe in "health", "ready":
                    assert (await buyer.http.get(f"{worker.url}/{probe}")).status_code == 200
        logged = len(worker.log)
        worker.process.terminate()
        assert worker.process.wait(60) in (0, -signal.SIGTERM)

    assert keys[0] != keys[1]
    assert [line[6:] for line in worker.log.splitlines() if line.startswith("EVENT")] == [
        *("enter news-sales", "enter sport-sales", "leave sport-sales", "leave news-sales")
    ]
    ending = worker.log[logged:]
    assert "shutdown complete" in ending and "Traceback" not in ending
    listed = adcp_http("unsettled", "list", "--json", "--server", "titles:news", **SETTINGS)
    assert [each["request"]["po_number"] for each in json.loads(listed.stdout)] == ["news"]
