import shutil
from pathlib import Path

import pytest

from adcp_http import AuthInfo
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.samples import buy_request, products_reply, products_request
from tests.support.worker import Worker

SELLER, RESOLVER = examples("docs/agents.md", "python")


@pytest.fixture(autouse=True)
def project(clean_surroundings):
    shutil.copy(ROOT / "examples/products.json", ".")
    Path("seller.py").write_text(SELLER)


async def test_the_seller_sells(tmp_path):
    with Worker(tmp_path, "seller:app", MCP_AUTH_TOKENS="buyer:secret") as worker:
        async with Rpc(worker.url) as stranger, Rpc(worker.url, token="secret") as buyer:
            found = await stranger.call("get_products", products_request())
            bought = await buyer.call("create_media_buy", buy_request())
    assert [product["product_id"] for product in found["products"]] == ["video"]
    assert bought["media_buy_status"] == "pending_creatives"


async def test_the_resolver_keeps_accounts_to_their_callers():
    exec(RESOLVER, page := {})
    server = page["server"]

    @server.tool
    async def get_products(request):
        return products_reply()

    request = products_request(account={"account_id": "acct-1"})
    outcomes = [
        (await server.invoke("get_products", request, AuthInfo(caller))).outcome
        for caller in ("pinnacle", "other")
    ]
    assert outcomes == ["completed", "ACCOUNT_NOT_FOUND"]
