from pathlib import Path

import httpx2
import pytest

from adcp_http.seller.catalogue.file import PUBLISHER_FIELDS, Format, Price, Product
from tests.docs.test_seller import CATALOGUE, SETTINGS, printed
from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.rpc import Rpc
from tests.support.worker import Worker

[RATES] = examples("docs/catalogue.md", "csv")
PREVIEW, CONFIRM, REVERT = examples("docs/catalogue.md", "sh")


def test_every_field_is_described():
    page = (ROOT / "docs/catalogue.md").read_text()
    fields = PUBLISHER_FIELDS.union(*(table.model_fields for table in (Format, Price, Product)))
    assert [name for name in fields if f"`{name}`" not in page] == []


@pytest.mark.slow
async def test_a_rate_card_is_imported_under_a_running_seller(tmp_path):
    Path("catalogue.toml").write_text(CATALOGUE)
    Path("rates.csv").write_text(RATES)
    with Worker(tmp_path, flags=["--timeout-keep-alive", "600"], **SETTINGS) as worker:
        async with Rpc(worker.url, token="secret") as buyer:

            async def prices():
                reply = await buyer.call("get_products", {"buying_mode": "wholesale"})
                options = (each for p in reply["products"] for each in p["pricing_options"])
                return {each["pricing_option_id"]: each["fixed_price"] for each in options}

            await prices()
            *_, shown = printed(PREVIEW)
            assert await prices() == {"cpm": 12}
            printed(CONFIRM, CODE=shown["confirm"])
            assert await prices() == {"cpm": 14, "cpm_gbp": 12, "day": 2400}
            assert printed(REVERT)[0]["saved"] == ["products"]
            assert await prices() == {"cpm": 12}
        served = httpx2.get(httpx2.URL(worker.url).join("/.well-known/adagents.json"))

    assert "home_page,Home page banner" in Path("before.csv").read_text()
    assert served.json()["authorized_agents"][0]["url"] == "https://sales.trail.example/mcp"
