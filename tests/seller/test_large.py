"""Large creatives, buys and libraries."""

import pytest

from adcp_http.seller import Seller
from tests.seller.buyer import DISPLAY, Buyer, banner
from tests.support.bookings import Faulty


def padded(id, size):
    creative = banner(id)
    creative["assets"]["image"]["alt_text"] = "x" * size
    return creative


async def listed(buyer, **request):
    reply = await buyer.call("list_creatives", **request)
    return [each["creative_id"] for each in reply["creatives"]], reply


@pytest.mark.parametrize(
    "creative", [banner(name="x" * 4 * 2**20), padded("banner", 600_000)], ids=["name", "asset"]
)
async def test_an_oversized_creative_is_refused(buyer, creative):
    synced = await buyer.refusal("sync_creatives", creatives=[creative], validation_mode="strict")
    order = buyer.order(DISPLAY | {"creatives": [creative]})
    assert synced[0] == (await buyer.refusal("create_media_buy", **order))[0] == "INVALID_REQUEST"
    assert (await listed(buyer))[0] == []


async def test_an_oversized_buy_is_refused(buyer):
    order = buyer.order(*[DISPLAY | {"context": {"a": "x" * 800_000}}] * 3)
    assert await buyer.refusal("create_media_buy", **order) == ("INVALID_REQUEST", "packages")


async def test_a_page_of_large_creatives_ends_early(buyer):
    await buyer.call("sync_creatives", creatives=[padded(id, 400_000) for id in "abc"])
    for filters in ({}, {"creative_ids": list("abc")}):
        first, reply = await listed(buyer, filters=filters)
        assert (first, reply["query_summary"]["total_matching"]) == (["a", "b"], 3)
        following = {"cursor": reply["pagination"]["cursor"]}
        assert (await listed(buyer, filters=filters, pagination=following))[0] == ["c"]


async def test_a_page_of_large_buys_ends_early(buyer):
    package = DISPLAY | {"context": {"a": "x" * 400_000}}
    ids = [(await buyer.buy(package))["media_buy_id"] for _ in range(3)]
    for request in ({"status_filter": "pending_creatives"}, {"media_buy_ids": ids}):
        reply = await buyer.call("get_media_buys", **request)
        assert len(reply["media_buys"]) == 2
        following = {"cursor": reply["pagination"]["cursor"]}
        assert await buyer.listed(pagination=following, **request) == ids[2:]


async def test_a_page_of_creatives_reads_only_its_creatives():
    seller = Seller(store=Faulty("memory://"))
    buyer = Buyer(seller)
    await buyer.call("sync_creatives", creatives=[banner(f"c{n:02}") for n in range(100)])
    buy = await buyer.buy(DISPLAY | {"creative_assignments": [{"creative_id": "c50"}]})
    await listed(buyer)
    for request, first, total in [
        ({"sort": {"field": "name"}}, "c99", 100),
        ({"sort": {"field": "name", "direction": "asc"}}, "c00", 100),
        ({"sort": {"field": "name"}, "filters": {"statuses": ["pending_review"]}}, "c99", 100),
        ({"filters": {"creative_ids": ["c07", "none"]}}, "c07", 1),
        ({"filters": {"media_buy_ids": [buy["media_buy_id"]]}}, "c50", 1),
        ({"filters": {"assigned_to_packages": [buy["packages"][0]["package_id"]]}}, "c50", 1),
    ]:
        seller.store.keys_read = 0
        ids, reply = await listed(buyer, pagination={"max_results": 5}, **request)
        assert seller.store.keys_read <= 13
        assert (ids[0], reply["query_summary"]["total_matching"]) == (first, total)
    await seller.close()


async def test_an_oversized_account_is_refused(buyer):
    entity = {"legal_name": "Acme", "ext": {"notes": "x" * 70_000}}
    entry = buyer.account | {"billing": "operator", "billing_entity": entity}
    [result] = (await buyer.call("sync_accounts", accounts=[entry]))["accounts"]
    assert "65,536 bytes" in result["errors"][0]["message"]
    assert (await buyer.call("list_accounts"))["accounts"] == []
