"""A page of 50 from the listings of the reference seller, when it has very many records."""

import argparse
import asyncio
import random
import sys
from contextlib import AsyncExitStack
from functools import partial

from adcp_http import new_id
from adcp_http.core.paging import cursor_at
from adcp_http.seller.creatives import library
from adcp_http.seller.media_buys import buys
from benchmarks import wire
from benchmarks.features import compare, connect
from benchmarks.shop import Shop
from benchmarks.stage import Stage

TOPICS = ["sport", "news", "travel", "food", "finance", "music", "cars", "health"]
BATCH = 200


async def store_copies(shop, count):
    """Makes one record of each kind as a buyer does, and the rest directly. Gives the buys' ids."""
    await shop.buyer.running_buy()
    await shop.buyer.call("list_creatives")  # It looks once for those of an earlier release.
    store, ids = shop.seller.store_for("nike"), [new_id("mb") for _ in range(count)]
    kinds = library.CREATIVES, buys.BUYS, "accounts"
    [creative], [buy], [account] = [await store.list(kind) for kind in kinds]
    for first in range(0, count, BATCH):
        async with shop.seller.transaction() as change:
            store = change.store_for("nike")
            for number, id in enumerate(ids[first : first + BATCH], first):
                copy = {"creative_id": id, "name": id, "key": f"{creative['account_id']}/{id}"}
                await library.put(store, library.Creative.from_json(creative | copy))
                copy = {"media_buy_id": id, "status": "completed" if number % 10 else "active"}
                await buys.save(store, buys.Buy.from_json(buy | copy))
                await store.put("accounts", f"acc_{id}", account | {"account_id": f"acc_{id}"})
    return ids


async def listings(stack, stage, products, records):
    """By name, a call for a full page."""
    chance = random.Random(1)
    shop = Shop(stage, products, keywords=lambda n: [*chance.sample(TOPICS, 2), f"k{n}"])
    buyer = shop.shopper(await connect(stack, shop.seller, auth_tokens=f"nike:{wire.TOKEN}"))
    ids = await store_copies(shop, records)

    async def full_page(tool, **request):
        page = (await buyer.call(tool, **request))[tool.partition("_")[2]]
        assert len(page) == 50, f"{tool} has no full page: give more --records"

    brief = {"buying_mode": "brief", "brief": "video about sport and travel"}
    middle = {"cursor": cursor_at(str(products // 2))}, {"cursor": cursor_at(ids[records // 2])}
    asked = {
        "get_products by brief": brief,
        "get_products by brief and filter": brief | {"filters": {"channels": ["olv"]}},
        "get_products in the middle": {"buying_mode": "wholesale", "pagination": middle[0]},
        "get_media_buys that are active": {},
        "get_media_buys in the middle": {"status_filter": "completed", "pagination": middle[1]},
        "list_creatives": {},
        "list_creatives sorted by name": {"sort": {"field": "name"}},
        "list_creatives by part of a name": {"filters": {"name_contains": "7"}},
        "list_accounts": {},
    }
    return {name: partial(full_page, name.split()[0], **each) for name, each in asked.items()}


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--products", type=int, default=10_000, help="against a tenth of them")
    parser.add_argument("--records", type=int, default=100_000, help="of each kind, against 1,000")
    given, missed = parser.parse_args(), False
    with Stage() as stage:
        async with AsyncExitStack() as stack:
            small = await listings(stack, stage, given.products // 10, 1000)
            large = await listings(stack, stage, given.products, given.records)
            for name in small:
                cost = await compare(small[name], large[name], with_heap=False)
                missed |= cost.time > (2 if name.startswith("get_products") else 1.5)
                print(f"{name:36} {cost.small_ms:6.2f} {cost.large_ms:6.2f} ms {cost.time:5.2f}x")
    return missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
