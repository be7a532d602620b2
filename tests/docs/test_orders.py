from pathlib import Path

import pytest

from adcp_http.seller import Seller
from tests.docs.test_creatives import printed
from tests.seller.buyer import GUARANTEED, Buyer
from tests.support.docs import examples

[COMMANDS] = examples("docs/orders.md", "sh")


@pytest.mark.slow
async def test_a_publisher_decides_exports_and_stops_orders(clean_surroundings):
    buyer = Buyer(Seller())
    buy, task, other = await buyer.buy(), await buyer.buy(GUARANTEED), await buyer.buy(GUARANTEED)
    asked, _, approved, *listed, exported, paused, resumed, canceled = printed(
        COMMANDS, TASK=task["task_id"], OTHER_TASK=other["task_id"], BUY=buy["media_buy_id"]
    )
    assert (asked["billed_to"], asked["packages"][0]["price"]) == ("agency.example", 35)
    assert {each["media_buy_id"] for each in listed} == {
        each["media_buy_id"] for each in (buy, approved)
    }
    assert (await buyer.seller.tasks.get(other["task_id"])).status == "rejected"
    assert exported["packages"] == len(Path("orders.csv").read_text().splitlines()) - 1 == 2
    assert "publisher_pause" in paused and "publisher_pause" not in resumed
    assert (await buyer.read(buy))["cancellation"] == canceled["cancellation"]
    await buyer.seller.close()
